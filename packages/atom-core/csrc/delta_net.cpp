// The gated delta net: a short causal convolution, and a matrix of memory for each head.
#include <cmath>

#include "matrix.h"
#include "team.h"
#include "tiles.h"

namespace atom {
namespace {

constexpr int64_t kChunk = 32;

// runtime/state.py defines the table.
class Runs {
 public:
  struct Run {
    int64_t first, tokens, source, target;
  };

  Runs(const Tensor& table, int64_t tokens, const Tensor& state)
      : table_(table), tokens_(tokens), slots_(state.shape[0]) {
    table.expect_integers("runs", {kAny, 4});
    require(state.dtype == DType::float32, "state must be float32");
  }

  Run operator[](int64_t i) const {
    return {table_.integer(i, 0), table_.integer(i, 1), table_.integer(i, 2), table_.integer(i, 3)};
  }

  int64_t checked_count() const {
    int64_t count = 0;
    for (; count < table_.shape[0] && (*this)[count].tokens; count++) {
      const Run run = (*this)[count];
      require(run.first >= 0 && run.tokens > 0 && run.tokens <= tokens_ - run.first, "a run leaves the step's ",
              tokens_, " tokens");
      require(run.target >= 0 || run.tokens <= kChunk, "a run that keeps no state has over ", kChunk, " tokens");
      require(std::min(run.source, run.target) >= -1 && std::max(run.source, run.target) < slots_,
              "a run goes from state ", run.source, " to ", run.target, ", but there are ", slots_);
    }
    return count;
  }

 private:
  Tensor table_;
  int64_t tokens_, slots_;
};

class CausalConv final : public Op {
 public:
  CausalConv(const Tensor& x, const Tensor& taps, const Tensor& history, const Tensor& runs)
      : x_(x), taps_(taps), history_(history), runs_(runs, x.shape[0], history) {
    x.expect_floats("x", {kAny, kAny, kAny});
    taps.expect_floats("taps", {kAny, x.shape[1], x.width()});
    history.expect_floats("history", {kAny, taps.shape[0] - 1, x.shape[1], x.width()});
    require(taps.shape[0] > 0, "a convolution needs a tap");
  }

  void run(Team& team) const override {
    const int64_t heads = x_.shape[1], width = x_.width(), padded = round_up(width, kLanes), count = taps_.shape[0];
    float *taps = team.scratch((2 * count + 1) * padded), *ring = taps + count * padded, *out = ring + count * padded;
    team.for_each_row(runs_.checked_count() * heads, [&](int64_t item) {
      const Runs::Run run = runs_[item / heads];
      const int64_t head = item % heads;
      auto input = [&](int64_t i) { return ring + i % count * padded; };
      std::fill_n(ring, count * padded, 0.0f);
      for (int64_t i = 0; i < count; i++) widen(taps_.dtype, taps_.at(i, head), width, taps + i * padded);
      for (int64_t i = 0; run.source >= 0 && i + 1 < count; i++)
        widen(DType::float32, history_.at(run.source, i, head), width, input(i));
      for (int64_t t = 0; t < run.tokens; t++) {
        widen(x_.dtype, x_.at(run.first + t, head), width, input(t + count - 1));
        std::fill_n(out, padded, 0.0f);
        for (int64_t i = 0; i < count; i++) {
          const float* row = input(t + i);
          for (int64_t c = 0; c < padded; c += kLanes)
            store(out + c, load(out + c) + load(row + c) * load(taps + i * padded + c));
        }
        for (int64_t c = 0; c < padded; c += kLanes) store(out + c, load(out + c) * sigmoid(load(out + c)));
        narrow(out, width, x_.dtype, x_.at(run.first + t, head));
      }
      for (int64_t i = 0; run.target >= 0 && i + 1 < count; i++)
        narrow(input(run.tokens + i), width, DType::float32, history_.at(run.target, i, head));
    });
  }

 private:
  Tensor x_, taps_, history_;
  Runs runs_;
};

// A head's columns are independent. So a strip of them stays in L1 while a chunk of tokens goes by, and one pass
// over it writes a token, answers that token's query, and recalls what the next token's key finds.
class DeltaRule final : public Op {
 public:
  DeltaRule(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& betas,
            const Tensor& steps, const Tensor& log_rates, const Tensor& step_bias, const Tensor& memory,
            const Tensor& runs)
      : out_(out),
        queries_(queries),
        keys_(keys),
        values_(values),
        betas_(betas),
        steps_(steps),
        log_rates_(log_rates),
        step_bias_(step_bias),
        memory_(memory),
        runs_(runs, keys.shape[0], memory) {
    keys.expect_floats("keys", {kAny, kAny, kAny});
    const int64_t tokens = keys.shape[0], heads = keys.shape[1];
    queries.expect_floats("queries", {tokens, heads, keys.width()});
    values.expect_floats("values", {tokens, heads, kAny, kAny});
    const int64_t group = values.shape[2];
    out.expect_floats("out", {tokens, heads * group, values.width()});
    betas.expect_floats("betas", {tokens, heads, group}), steps.expect_floats("steps", {tokens, heads, group});
    log_rates.expect_floats("log_rates", {heads * group}), step_bias.expect_floats("step_bias", {heads * group});
    memory.expect_floats("memory", {kAny, heads * group, keys.width(), values.width()});
  }

  void run(Team& team) const override {
    const int64_t heads = out_.shape[1];
    team.for_each(runs_.checked_count() * heads,
                  [&](int64_t item) { run_head(team, runs_[item / heads], item % heads); });
  }

 private:
  static constexpr int64_t kVectors = kRegisters == 32 ? 4 : 2;

  // Unit queries and keys, `stride` apart, with a key of zeros after the last.
  struct Chunk {
    float *queries, *keys, *values, betas[kChunk], decays[kChunk];
    int64_t tokens, key_stride, value_stride;
  };

  void run_head(const Team& team, const Runs::Run& run, int64_t head) const {
    const int64_t depth = keys_.width(), width = values_.width(), group = values_.shape[2];
    Chunk chunk;
    chunk.key_stride = round_up(depth, kLanes), chunk.value_stride = round_up(width, kLanes);
    float* strip =
        team.scratch(depth * kVectors * kLanes + (2 * kChunk + 1) * chunk.key_stride + kChunk * chunk.value_stride);
    chunk.queries = strip + depth * kVectors * kLanes, chunk.keys = chunk.queries + kChunk * chunk.key_stride;
    chunk.values = chunk.keys + (kChunk + 1) * chunk.key_stride;
    const float rate = std::exp(log_rates_.number(head)), bias = step_bias_.number(head);

    for (int64_t done = 0; done < run.tokens; done += kChunk) {
      chunk.tokens = std::min(kChunk, run.tokens - done);
      for (int64_t t = 0; t < chunk.tokens; t++) {
        const int64_t token = run.first + done + t;
        unit(queries_, token, head / group, 1 / std::sqrt(float(depth)), chunk.queries + t * chunk.key_stride);
        unit(keys_, token, head / group, 1, chunk.keys + t * chunk.key_stride);
        widen(values_.dtype, values_.at(token, head / group, head % group), width,
              chunk.values + t * chunk.value_stride);
        const float step = steps_.number(token, head / group, head % group) + bias;
        chunk.decays[t] = std::exp(-rate * (step > 20 ? step : std::log1p(std::exp(step))));
        chunk.betas[t] = 1 / (1 + std::exp(-betas_.number(token, head / group, head % group)));
      }
      std::fill_n(chunk.keys + chunk.tokens * chunk.key_stride, depth, 0.0f);
      const bool in_place = run.tokens == 1 && run.source >= 0 && run.target >= 0 && width % kLanes == 0;
      for (int64_t column = 0; column < width; column += kVectors * kLanes)
        with_count<kVectors>(ceil_div(width - column, kLanes), [&](auto vectors) {
          if (in_place) step_strip<vectors>(chunk, run, head, column);
          else run_strip<vectors>(chunk, done ? run.target : run.source, run.target, head, column, strip);
        });
      for (int64_t t = 0; t < chunk.tokens; t++)
        narrow(chunk.values + t * chunk.value_stride, width, out_.dtype, out_.at(run.first + done + t, head));
    }
  }

  static void unit(const Tensor& rows, int64_t token, int64_t head, float length, float* to) {
    Vec squares{};
    widen(rows.dtype, rows.at(token, head), rows.width(), to);
    for (int64_t c = 0; c < rows.width(); c += kLanes) squares += load(to + c) * load(to + c);
    const float scale = length / std::sqrt(sum(squares) + 1e-6f);
    for (int64_t c = 0; c < rows.width(); c += kLanes) store(to + c, load(to + c) * scale);
  }

  // One token is bound by memory, so it skips the copy, and both passes fetch their share of the next head.
  template <int vectors>
  void step_strip(const Chunk& chunk, const Runs::Run& run, int64_t head, int64_t column) const {
    const int64_t depth = keys_.width(), row_stride = memory_.stride[2], ahead = memory_.stride[1] * sizeof(float);
    const float *whole = reinterpret_cast<const float*>(memory_.at(run.source, head)), *from = whole + column;
    const float *upcoming = whole + column * depth, decay = chunk.decays[0];
    float *to = reinterpret_cast<float*>(memory_.at(run.target, head)) + column, *values = chunk.values + column;
    auto fetch = [&] {
      ATOM_UNROLL for (int64_t line = 0; line < vectors * kLanes / 2; line += 16)
        prefetch<2>(upcoming + line, ahead);
      upcoming += vectors * kLanes / 2;
    };
    Vec deltas[vectors] = {}, answers[vectors] = {};
    for (int64_t i = 0; i < depth; i++, fetch()) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        deltas[v] += load(from + i * row_stride + v * kLanes) * chunk.keys[i];
    }
    ATOM_UNROLL for (int v = 0; v < vectors; v++)
      deltas[v] = (load(values + v * kLanes) - deltas[v] * decay) * chunk.betas[0];
    for (int64_t i = 0; i < depth; i++, fetch()) {
      const float written = chunk.keys[i], asked = chunk.queries[i];
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        const Vec row = load(from + i * row_stride + v * kLanes) * decay + deltas[v] * written;
        store(to + i * row_stride + v * kLanes, row);
        answers[v] += row * asked;
      }
    }
    ATOM_UNROLL for (int v = 0; v < vectors; v++)
      store(values + v * kLanes, answers[v]);
  }

  // Replaces the chunk's values with its outputs.
  template <int vectors>
  void run_strip(const Chunk& chunk, int64_t source, int64_t target, int64_t head, int64_t column, float* strip) const {
    const int64_t depth = keys_.width(), row_stride = memory_.stride[2];
    const int64_t last = std::min(kLanes, values_.width() - column - (vectors - 1) * kLanes);
    auto stored = [&](int64_t slot) { return reinterpret_cast<float*>(memory_.at(slot, head)) + column; };
    Vec recalled[vectors] = {};
    const float* from = source < 0 ? nullptr : stored(source);
    for (int64_t i = 0; i < depth; i++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        Vec row{};
        if (from) {
          const float* at = from + i * row_stride + v * kLanes;
          prefetch<2>(at, depth * row_stride * sizeof(float));  // the next head
          row = v + 1 < vectors || last == kLanes ? load(at) : load_first(at, last);
        }
        store(strip + (i * vectors + v) * kLanes, row);
        recalled[v] += row * chunk.keys[i];
      }
    }
    for (int64_t t = 0; t < chunk.tokens; t++) {
      const float *query = chunk.queries + t * chunk.key_stride, *key = chunk.keys + t * chunk.key_stride;
      const float *next_key = key + chunk.key_stride, decay = chunk.decays[t];
      float* values = chunk.values + t * chunk.value_stride + column;
      Vec deltas[vectors], answers[vectors] = {};
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        deltas[v] = (load(values + v * kLanes) - std::exchange(recalled[v], Vec{}) * decay) * chunk.betas[t];
      for (int64_t i = 0; i < depth; i++) {
        const float written = key[i], asked = query[i], next = next_key[i];
        ATOM_UNROLL for (int v = 0; v < vectors; v++) {
          const Vec row = load(strip + (i * vectors + v) * kLanes) * decay + deltas[v] * written;
          store(strip + (i * vectors + v) * kLanes, row);
          answers[v] += row * asked, recalled[v] += row * next;
        }
      }
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        store(values + v * kLanes, answers[v]);
    }
    if (target < 0) return;
    float* to = stored(target);
    for (int64_t i = 0; i < depth; i++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        const Vec row = load(strip + (i * vectors + v) * kLanes);
        if (v + 1 < vectors || last == kLanes) store(to + i * row_stride + v * kLanes, row);
        else store_first(to + i * row_stride + v * kLanes, row, last);
      }
    }
  }

  Tensor out_, queries_, keys_, values_, betas_, steps_, log_rates_, step_bias_, memory_;
  Runs runs_;
};

}  // namespace

extern "C" Object* atom_causal_conv(const Tensor& x, const Tensor& taps, const Tensor& history, const Tensor& runs) {
  return create<CausalConv>(x, taps, history, runs);
}

extern "C" Object* atom_delta_rule(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values,
                                   const Tensor& betas, const Tensor& steps, const Tensor& log_rates,
                                   const Tensor& step_bias, const Tensor& memory, const Tensor& runs) {
  return create<DeltaRule>(out, queries, keys, values, betas, steps, log_rates, step_bias, memory, runs);
}

}  // namespace atom
