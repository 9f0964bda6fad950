// Mamba-2's recurrence (Dao and Gu, 2024). Each head has a state S of [state_size][head_dim], and for each token:
//
//   S = exp(A dt) * S + outer(B, dt * x);   out = C S + D * x
//
// The paper's form by matmuls rounds according to where a chunk starts. Here every token takes the same operations in
// the same order, so its bits do not. The elements of S are independent, so a tile of them stays in registers while a
// chunk of tokens goes by, and costs three operations a token and no memory access.
#include "layers/segments.h"
#include "runtime/op.h"
#include "vectors/math.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

// Between chunks the state passes through its slot, so a segment that has none must fit one chunk.
constexpr int64_t kChunkTokens = kMaxVerifiedTokens;
constexpr int64_t kTileRows = 4;
constexpr int64_t kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int64_t kMaxHeadsPerItem = 8;  // their states stay in L2 from one chunk to the next
constexpr int64_t kPrefetchBytes = 4096;

// The inputs of one group, and of one of its heads, in float32.
struct Chunk {
  int64_t state_stride, head_stride;
  float *b, *c;
  float* inputs;  // dt * x
  float* outputs;
  int64_t first_token = 0, num_tokens = 0;
  float decays[kChunkTokens] = {};
};

class SelectiveScan final : public Op {
 public:
  SelectiveScan(const Tensor& out, const Tensor& x, const Tensor& b, const Tensor& c, const Tensor& time_steps,
                const Tensor& gates, const AtomScanWeights& weights, const Tensor& state, const Tensor& segments)
      : out_(out),
        x_(x),
        b_(b),
        c_(c),
        time_steps_(time_steps),
        gates_(gates),
        a_log_(weights.a_log),
        dt_bias_(weights.dt_bias),
        skip_(weights.skip),
        min_step_(weights.min_step),
        max_step_(weights.max_step),
        state_(state),
        segments_(segments, x.shape[0], state) {
    x.expect_floats("x", {kAny, kAny, kAny});
    const int64_t num_tokens = x.shape[0];
    const int64_t num_heads = x.shape[1];
    out.expect_floats("out", {num_tokens, num_heads, head_dim()});
    if (gates) gates.expect_floats("gates", {num_tokens, num_heads, head_dim()});
    b.expect_floats("b", {num_tokens, kAny, kAny});
    c.expect_floats("c", {num_tokens, b.shape[1], state_size()});
    require(b.shape[1] > 0 && num_heads % b.shape[1] == 0, b.shape[1], " groups do not divide ", num_heads, " heads");
    time_steps.expect_floats("time_steps", {num_tokens, num_heads});
    a_log_.expect_floats("a_log", {num_heads});
    dt_bias_.expect_floats("dt_bias", {num_heads});
    skip_.expect_floats("skip", {num_heads});
    require(min_step_ <= max_step_, "min_step must not exceed max_step");
    state.expect_floats("state", {kAny, num_heads, state_size(), head_dim()});
  }

  void run(Team& team) const override {
    const int64_t num_groups = b_.shape[1];
    const int64_t group_size = x_.shape[1] / num_groups;
    const int64_t num_segments = segments_.checked_count();
    const int64_t num_states = num_segments * x_.shape[1];
    const int64_t heads_per_item = std::clamp<int64_t>(num_states / (4 * team.size()), 1, kMaxHeadsPerItem);
    const int64_t items_per_group = ceil_div(group_size, heads_per_item);
    team.account([&] { return Account{"selective scan", num_states * state_size() * head_dim() * state_.item_size}; });
    team.for_each(num_segments * num_groups * items_per_group, [&](int64_t item) {
      const int64_t group = item / items_per_group % num_groups;
      const int64_t first_head = group * group_size + item % items_per_group * heads_per_item;
      const int64_t end_head = std::min(first_head + heads_per_item, (group + 1) * group_size);
      run_heads(segments_[item / items_per_group / num_groups], group, first_head, end_head);
    });
  }

 private:
  int64_t head_dim() const { return x_.width(); }
  int64_t state_size() const { return b_.width(); }

  // Null for kNoSlot.
  float* state_of(int64_t slot, int64_t head) const {
    return slot == kNoSlot ? nullptr : reinterpret_cast<float*>(state_.at(slot, head));
  }

  void run_heads(const Segment& segment, int64_t group, int64_t first_head, int64_t end_head) const {
    const int64_t state_stride = padded_stride(state_size());
    const int64_t head_stride = round_up(head_dim(), kLanes);
    Scratch scratch;
    float* gates = scratch.floats(head_stride);
    Chunk chunk{.state_stride = state_stride,
                .head_stride = head_stride,
                .b = scratch.floats(kChunkTokens * state_stride),
                .c = scratch.floats(kChunkTokens * state_stride),
                .inputs = scratch.floats(kChunkTokens * head_stride),
                .outputs = scratch.floats(kChunkTokens * head_stride)};

    for (int64_t done = 0; done < segment.num_tokens; done += kChunkTokens) {
      chunk.first_token = segment.first_token + done;
      chunk.num_tokens = std::min(kChunkTokens, segment.num_tokens - done);
      for (int64_t t = 0; t < chunk.num_tokens; t++) {
        widen(b_.dtype, b_.at(chunk.first_token + t, group), state_size(), chunk.b + t * state_stride);
        widen(c_.dtype, c_.at(chunk.first_token + t, group), state_size(), chunk.c + t * state_stride);
      }
      for (int64_t head = first_head; head < end_head; head++) {
        read_head(chunk, head);
        run_head(chunk, state_of(done ? segment.write_slot : segment.read_slot, head),
                 state_of(segment.write_slot, head));
        write_head(chunk, head, gates);
      }
    }
  }

  // Also starts the outputs, at D * x.
  void read_head(Chunk& chunk, int64_t head) const {
    const float rate = std::exp(a_log_.number(head));
    const float bias = dt_bias_.number(head);
    const float skip = skip_.number(head);
    for (int64_t t = 0; t < chunk.num_tokens; t++) {
      const int64_t token = chunk.first_token + t;
      prefetch_for_later(token, head);
      const float step = std::clamp(softplus(time_steps_.number(token, head) + bias), min_step_, max_step_);
      chunk.decays[t] = exp(splat(-rate * step))[0];  // which is never subnormal
      float* inputs = chunk.inputs + t * chunk.head_stride;
      widen(x_.dtype, x_.at(token, head), head_dim(), inputs);
      for (int64_t i = 0; i < head_dim(); i += kLanes) {
        store(chunk.outputs + t * chunk.head_stride + i, load(inputs + i) * skip);
        store(inputs + i, load(inputs + i) * step);
      }
    }
  }

  // A head has only a few cache lines in each token's row, which no hardware prefetcher follows.
  ATOM_INLINE void prefetch_for_later(int64_t token, int64_t head) const {
    const auto prefetch = [&](const Tensor& rows, int64_t heads_ahead) {
      const int64_t head_bytes = head_dim() * rows.item_size;
      for (int64_t byte = 0; byte < head_bytes; byte += kCacheLine)
        prefetch_to_l2(rows.at(token, head), heads_ahead * head_bytes + byte);
    };
    prefetch(x_, 1);
    prefetch(out_, 0);
    if (gates_) prefetch(gates_, 0);
  }

  void write_head(const Chunk& chunk, int64_t head, float* gates) const {
    for (int64_t t = 0; t < chunk.num_tokens; t++) {
      const int64_t token = chunk.first_token + t;
      float* outputs = chunk.outputs + t * chunk.head_stride;
      if (gates_) {
        widen(gates_.dtype, gates_.at(token, head), head_dim(), gates);
        for (int64_t i = 0; i < head_dim(); i += kLanes)
          store(outputs + i, load(outputs + i) * load(gates + i) * sigmoid(load(gates + i)));
      }
      narrow(outputs, head_dim(), out_.dtype, out_.at(token, head));
    }
  }

  // A null `from` is zeros, and a null `to` keeps nothing.
  void run_head(const Chunk& chunk, const float* from, float* to) const {
    for (int64_t row = 0; row < state_size(); row += kTileRows)
      for (int64_t column = 0; column < head_dim(); column += kTileVectors * kLanes)
        with_count<kTileRows>(state_size() - row, [&](auto rows) {
          with_count<kTileVectors>(ceil_div(head_dim() - column, kLanes),
                                   [&](auto vectors) { run_tile<rows, vectors>(chunk, from, to, row, column); });
        });
  }

  template <int rows, int vectors>
  void run_tile(const Chunk& chunk, const float* from, float* to, int64_t row, int64_t column) const {
    const int64_t row_stride = state_.stride[2];
    const int64_t last_lanes = std::min(kLanes, head_dim() - column - (vectors - 1) * kLanes);
    const auto is_whole = [&](int v) { return v + 1 < vectors || last_lanes == kLanes; };
    const auto offset = [&](int r, int v) { return (row + r) * row_stride + column + v * kLanes; };

    Vec tile[rows][vectors];
    ATOM_UNROLL for (int i = 0; i < rows * vectors; i++) {
      const int r = i / vectors;
      const int v = i % vectors;
      tile[r][v] = Vec{};
      if (!from) continue;
      prefetch_to_l1(from + offset(r, v), kPrefetchBytes);
      tile[r][v] = is_whole(v) ? load(from + offset(r, v)) : load_first(from + offset(r, v), last_lanes);
    }

    const int64_t num_tokens = chunk.num_tokens;
    const int64_t state_stride = chunk.state_stride;
    const int64_t head_stride = chunk.head_stride;
    const float* b = chunk.b + row;
    const float* c = chunk.c + row;
    const float* inputs = chunk.inputs + column;
    float* outputs = chunk.outputs + column;
    for (int64_t t = 0; t < num_tokens; t++) {
      const Vec decay = splat(chunk.decays[t]);
      Vec x[vectors], sums[vectors];
      ATOM_UNROLL for (int v = 0; v < vectors; v++) {
        x[v] = load(inputs + t * head_stride + v * kLanes);
        sums[v] = load(outputs + t * head_stride + v * kLanes);
      }
      ATOM_UNROLL for (int r = 0; r < rows; r++) {
        const Vec write = splat(b[t * state_stride + r]);
        const Vec read = splat(c[t * state_stride + r]);
        ATOM_UNROLL for (int v = 0; v < vectors; v++) {
          tile[r][v] = multiply_add(tile[r][v], decay, x[v] * write);
          sums[v] = multiply_add(tile[r][v], read, sums[v]);
        }
      }
      ATOM_UNROLL for (int v = 0; v < vectors; v++)
        store(outputs + t * head_stride + v * kLanes, sums[v]);
    }

    if (!to) return;
    ATOM_UNROLL for (int i = 0; i < rows * vectors; i++) {
      const int r = i / vectors;
      const int v = i % vectors;
      if (is_whole(v)) store(to + offset(r, v), tile[r][v]);
      else store_first(to + offset(r, v), tile[r][v], last_lanes);
    }
  }

  Tensor out_, x_, b_, c_, time_steps_, gates_, a_log_, dt_bias_, skip_;
  float min_step_, max_step_;
  Tensor state_;
  Segments segments_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_custom_selective_scan(AtomTensor out, AtomTensor x, AtomTensor b, AtomTensor c, AtomTensor time_steps,
                                       AtomTensor gates, AtomScanWeights weights, AtomTensor state,
                                       AtomTensor segments) {
  return atom::create<atom::SelectiveScan>(out, x, b, c, time_steps, gates, weights, state, segments);
}
