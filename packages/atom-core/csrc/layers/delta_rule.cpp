// The gated delta rule (Yang et al., 2024). Each head has a state S of [k_head_dim][v_head_dim], and for each token:
//
//   S = decay * S;   delta = beta * (value - key S);   S += outer(key, delta);   out = query S
//
// Each row of S has its own decay, which is the same for all unless the gates go by channel.
// The columns of S are independent. So a strip of them stays in L1 while a chunk of tokens goes by, and one pass over
// it writes a token, answers that token's query, and recalls what the next token's key finds.
#include "layers/segments.h"
#include "runtime/op.h"
#include "vectors/math.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

// Between chunks the state passes through its slot, so a segment that has none must fit one chunk.
constexpr int64_t kChunkTokens = kMaxVerifiedTokens;
constexpr int64_t kStripVectors = kRegisters == 32 ? 4 : 2;

// One head's inputs in float32. Queries and keys have unit length.
struct Chunk {
  int64_t key_stride, value_stride;
  float *queries, *keys, *decays;
  float* recall_keys;  // keys times decays, which read the state before it has decayed. Zeros follow the last.
  float* values;       // replaced by the outputs
  int64_t num_tokens = 0;
  float betas[kChunkTokens] = {};
};

void widen_to_length(const Tensor& rows, int64_t token, int64_t head, float length, float* to) {
  widen(rows.dtype, rows.at(token, head), rows.width(), to);
  Vec squares{};
  for (int64_t c = 0; c < rows.width(); c += kLanes) squares += load(to + c) * load(to + c);
  const float scale = length / std::sqrt(sum(squares) + 1e-6f);
  for (int64_t c = 0; c < rows.width(); c += kLanes) store(to + c, load(to + c) * scale);
}

class DeltaRule final : public Op {
 public:
  DeltaRule(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values,
            const AtomDeltaGates& gates, const Tensor& recurrent_state, const Tensor& segments)
      : out_(out),
        queries_(queries),
        keys_(keys),
        values_(values),
        betas_(gates.betas),
        time_steps_(gates.time_steps),
        a_log_(gates.a_log),
        dt_bias_(gates.dt_bias),
        min_log_decay_(gates.min_log_decay),
        state_(recurrent_state),
        segments_(segments, keys.shape[0], recurrent_state) {
    keys.expect_floats("keys", {kAny, kAny, kAny});
    const int64_t num_tokens = keys.shape[0];
    const int64_t num_k_heads = keys.shape[1];
    queries.expect_floats("queries", {num_tokens, num_k_heads, keys.width()});
    values.expect_floats("values", {num_tokens, num_k_heads, kAny, kAny});
    const int64_t group_size = values.shape[2];
    const int64_t num_v_heads = num_k_heads * group_size;
    out.expect_floats("out", {num_tokens, num_v_heads, values.width()});
    betas_.expect_floats("betas", {num_tokens, num_k_heads, group_size});
    a_log_.expect_floats("a_log", {num_v_heads});
    if (by_channel()) {
      time_steps_.expect_floats("time_steps", {num_tokens, num_v_heads, keys.width()});
      dt_bias_.expect_floats("dt_bias", {num_v_heads, keys.width()});
    } else {
      time_steps_.expect_floats("time_steps", {num_tokens, num_k_heads, group_size});
      dt_bias_.expect_floats("dt_bias", {num_v_heads});
    }
    state_.expect_floats("recurrent_state", {kAny, num_v_heads, keys.width(), values.width()});
  }

  void run(Team& team) const override {
    const int64_t num_v_heads = out_.shape[1];
    const int64_t num_items = segments_.checked_count() * num_v_heads;
    team.account([&] { return Account{"delta rule", num_items * k_head_dim() * v_head_dim() * state_.item_size}; });
    team.for_each(num_items, [&](int64_t item) { run_head(segments_[item / num_v_heads], item % num_v_heads); });
  }

 private:
  int64_t k_head_dim() const { return keys_.width(); }
  int64_t v_head_dim() const { return values_.width(); }

  bool by_channel() const { return dt_bias_.rank == 2; }

  // Null for kNoSlot.
  float* state_of(int64_t slot, int64_t head) const {
    return slot == kNoSlot ? nullptr : reinterpret_cast<float*>(state_.at(slot, head));
  }

  void run_head(const Segment& segment, int64_t head) const {
    const int64_t key_stride = round_up(k_head_dim(), kLanes);
    const int64_t value_stride = round_up(v_head_dim(), kLanes);
    Scratch scratch;
    float* strip = scratch.floats(k_head_dim() * kStripVectors * kLanes);
    Chunk chunk{.key_stride = key_stride,
                .value_stride = value_stride,
                .queries = scratch.floats(kChunkTokens * key_stride),
                .keys = scratch.floats(kChunkTokens * key_stride),
                .decays = scratch.floats(kChunkTokens * key_stride),
                .recall_keys = scratch.floats((kChunkTokens + 1) * key_stride),
                .values = scratch.floats(kChunkTokens * value_stride)};
    const float* from = state_of(segment.read_slot, head);
    float* to = state_of(segment.write_slot, head);
    const bool decoding = segment.num_tokens == 1 && from && to && v_head_dim() % kLanes == 0;

    for (int64_t done = 0; done < segment.num_tokens; done += kChunkTokens) {
      const int64_t first_token = segment.first_token + done;
      chunk.num_tokens = std::min(kChunkTokens, segment.num_tokens - done);
      read_chunk(chunk, first_token, head);
      for (int64_t column = 0; column < v_head_dim(); column += kStripVectors * kLanes)
        with_count<kStripVectors>(ceil_div(v_head_dim() - column, kLanes), [&](auto vectors) {
          if (decoding) decode_strip<vectors>(chunk, from, to, column);
          else run_strip<vectors>(chunk, from, to, column, strip);
        });
      for (int64_t t = 0; t < chunk.num_tokens; t++)
        narrow(chunk.values + t * value_stride, v_head_dim(), out_.dtype, out_.at(first_token + t, head));
      from = to;
    }
  }

  void read_chunk(Chunk& chunk, int64_t first_token, int64_t head) const {
    const int64_t k_head = head / values_.shape[2];
    const int64_t member = head % values_.shape[2];
    const float query_length = 1 / std::sqrt(float(k_head_dim()));
    for (int64_t t = 0; t < chunk.num_tokens; t++) {
      const int64_t token = first_token + t;
      widen_to_length(queries_, token, k_head, query_length, chunk.queries + t * chunk.key_stride);
      widen_to_length(keys_, token, k_head, 1, chunk.keys + t * chunk.key_stride);
      widen(values_.dtype, values_.at(token, k_head, member), v_head_dim(), chunk.values + t * chunk.value_stride);
      read_decays(token, head, chunk.decays + t * chunk.key_stride);
      for (int64_t c = t * chunk.key_stride; c < (t + 1) * chunk.key_stride; c += kLanes)
        store(chunk.recall_keys + c, load(chunk.keys + c) * load(chunk.decays + c));
      chunk.betas[t] = sigmoid(betas_.number(token, k_head, member));
    }
    std::fill_n(chunk.recall_keys + chunk.num_tokens * chunk.key_stride, k_head_dim(), 0.0f);
  }

  void read_decays(int64_t token, int64_t head, float* decays) const {
    const float rate = std::exp(a_log_.number(head));
    if (!by_channel()) {
      const int64_t group_size = values_.shape[2];
      const float step = time_steps_.number(token, head / group_size, head % group_size) + dt_bias_.number(head);
      const float log_decay = min_log_decay_ ? min_log_decay_ * sigmoid(rate * step) : -rate * softplus(step);
      std::fill_n(decays, round_up(k_head_dim(), kLanes), std::exp(log_decay));
      return;
    }
    Scratch scratch;
    float* biases = scratch.floats(k_head_dim());
    widen(dt_bias_.dtype, dt_bias_.at(head), k_head_dim(), biases);
    widen(time_steps_.dtype, time_steps_.at(token, head), k_head_dim(), decays);
    for (int64_t c = 0; c < k_head_dim(); c += kLanes) {
      const Vec steps = load(decays + c) + load(biases + c);
      Vec log_decays{};
      if (min_log_decay_) log_decays = min_log_decay_ * sigmoid(rate * steps);
      else
        for (int lane = 0; lane < kLanes; lane++) log_decays[lane] = -rate * softplus(steps[lane]);
      store(decays + c, exp(log_decays));
    }
  }

  // One token is bound by memory. So it works on the state where that lies, and both passes prefetch the next head's.
  template <int vectors>
  void decode_strip(const Chunk& chunk, const float* from, float* to, int64_t column) const {
    const int64_t num_rows = k_head_dim();
    const int64_t row_stride = state_.stride[2];
    const int64_t head_bytes = state_.stride[1] * sizeof(float);
    float* values = chunk.values + column;
    const float* upcoming = from + column * num_rows;
    auto prefetch_half_a_row = [&] {
      ATOM_UNROLL for (int64_t i = 0; i < vectors * kLanes / 2; i += kCacheLine / sizeof(float))
        prefetch_to_l2(upcoming + i, head_bytes);
      upcoming += vectors * kLanes / 2;
    };

    Vec deltas[vectors] = {};
    for (int64_t i = 0; i < num_rows; i++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        deltas[v] += load(from + i * row_stride + column + v * kLanes) * chunk.recall_keys[i];
      prefetch_half_a_row();
    }
    ATOM_UNROLL for (int v = 0; v < vectors; v++)
      deltas[v] = (load(values + v * kLanes) - deltas[v]) * chunk.betas[0];

    Vec outputs[vectors] = {};
    for (int64_t i = 0; i < num_rows; i++) {
      const float key = chunk.keys[i];
      const float query = chunk.queries[i];
      const float decay = chunk.decays[i];
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        const int64_t offset = i * row_stride + column + v * kLanes;
        const Vec row = load(from + offset) * decay + deltas[v] * key;
        store(to + offset, row);
        outputs[v] += row * query;
      }
      prefetch_half_a_row();
    }
    ATOM_UNROLL for (int v = 0; v < vectors; v++)
      store(values + v * kLanes, outputs[v]);
  }

  // `strip` holds these columns of the state meanwhile. A null `from` is zeros, and a null `to` keeps nothing.
  template <int vectors>
  void run_strip(const Chunk& chunk, const float* from, float* to, int64_t column, float* strip) const {
    const int64_t num_rows = k_head_dim();
    const int64_t row_stride = state_.stride[2];
    const int64_t last_lanes = std::min(kLanes, v_head_dim() - column - (vectors - 1) * kLanes);
    auto is_whole = [&](int v) { return v + 1 < vectors || last_lanes == kLanes; };
    auto in_strip = [&](int64_t i, int v) { return strip + (i * vectors + v) * kLanes; };

    Vec recalled[vectors] = {};  // key S, for the token about to be written
    for (int64_t i = 0; i < num_rows; i++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        Vec row{};
        if (from) {
          const float* stored = from + i * row_stride + column + v * kLanes;
          prefetch_to_l2(stored, num_rows * row_stride * sizeof(float));  // the next head
          row = is_whole(v) ? load(stored) : load_first(stored, last_lanes);
        }
        store(in_strip(i, v), row);
        recalled[v] += row * chunk.recall_keys[i];
      }
    }

    for (int64_t t = 0; t < chunk.num_tokens; t++) {
      const float* queries = chunk.queries + t * chunk.key_stride;
      const float* keys = chunk.keys + t * chunk.key_stride;
      const float* next_keys = chunk.recall_keys + (t + 1) * chunk.key_stride;
      const float* decays = chunk.decays + t * chunk.key_stride;
      float* values = chunk.values + t * chunk.value_stride + column;
      Vec deltas[vectors];
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        deltas[v] = (load(values + v * kLanes) - recalled[v]) * chunk.betas[t];
        recalled[v] = Vec{};
      }
      Vec outputs[vectors] = {};
      for (int64_t i = 0; i < num_rows; i++) {
        const float key = keys[i];
        const float query = queries[i];
        const float next_key = next_keys[i];
        const float decay = decays[i];
        ATOM_UNROLL for (int v = 0; v < vectors; v++) {
          const Vec row = load(in_strip(i, v)) * decay + deltas[v] * key;
          store(in_strip(i, v), row);
          outputs[v] += row * query;
          recalled[v] += row * next_key;
        }
      }
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        store(values + v * kLanes, outputs[v]);
    }

    if (!to) return;
    for (int64_t i = 0; i < num_rows; i++) {
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        float* stored = to + i * row_stride + column + v * kLanes;
        if (is_whole(v)) store(stored, load(in_strip(i, v)));
        else store_first(stored, load(in_strip(i, v)), last_lanes);
      }
    }
  }

  Tensor out_, queries_, keys_, values_, betas_, time_steps_, a_log_, dt_bias_;
  float min_log_decay_;
  Tensor state_;
  Segments segments_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_delta_rule(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values,
                            AtomDeltaGates gates, AtomTensor recurrent_state, AtomTensor segments) {
  return atom::create<atom::DeltaRule>(out, queries, keys, values, gates, recurrent_state, segments);
}
