#include <cmath>

#include "attention_plan.h"
#include "softmax_stream.h"

namespace atom {

class PagedAttention final : public Op {
 public:
  PagedAttention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const AttentionPlan* plan, double scale)
      : out_(out), queries_(queries), keys_(keys), values_(values), plan_(*plan), scale_(scale) {
    keys.expect_floats("keys", {kAny, plan->page_size, plan->kv_heads, kAny});
    values.expect_floats("values", {keys.shape[0], plan->page_size, plan->kv_heads, kAny});
    require(keys.dtype == values.dtype, "keys and values must have the same dtype");
    queries.expect_floats("queries", {kAny, plan->kv_heads * plan->group, keys.width()});
    out.expect_floats("out", {queries.shape[0], queries.shape[1], values.width()});
  }

  int64_t shared_floats() const override {
    return plan_.kv_heads * plan_.partial_rows * result_stride(values_.width());
  }

  void run(Team& team) const override {
    plan_.check_fits(queries_.shape[0], keys_);
    const int64_t pieces = plan_.pieces.size(), merges = plan_.merges.size(),
                  padding = out_.shape[0] - plan_.real_tokens;
    team.for_each(pieces * plan_.kv_heads,
                  [&](int64_t item) { attend(team, plan_.pieces[item % pieces], item / pieces); });
    if (merges)
      team.for_each(merges * plan_.kv_heads,
                    [&](int64_t item) { merge(team, plan_.merges[item % merges], item / merges); });
    if (padding)
      team.for_each_row(padding * out_.shape[1], [&](int64_t item) {
        std::memset(out_.at(plan_.real_tokens + item / out_.shape[1], item % out_.shape[1]), 0,
                    out_.width() * out_.item_size);
      });
  }

 private:
  using Piece = AttentionPlan::Piece;

  char* row_of(const Tensor& tensor, int64_t first_token, int64_t head, int64_t row) const {
    return tensor.at(first_token + row / plan_.group, head * plan_.group + row % plan_.group);
  }

  float* partial(const Team& team, int64_t head, int64_t row) const {
    return team.shared() + (head * plan_.partial_rows + row) * result_stride(values_.width());
  }

  // Calls body(i, page, offset) for the keys of the block that starts at `first`.
  template <class Body>
  ATOM_INLINE void for_each_key(const Piece& piece, int64_t first, Body&& body) const {
    const int64_t count = std::min(kBlockKeys, piece.key_end - first), page_size = plan_.page_size;
    for (int64_t i = 0, index = first / page_size, offset = first % page_size; i < count; index++, offset = 0)
      for (const int64_t page = plan_.pages[piece.page_origin + index]; offset < page_size && i < count; offset++)
        body(i++, page, offset);
  }

  void attend(const Team& team, const Piece& piece, int64_t head) const {
    const SoftmaxStream::Shape shape{
        piece.tokens * plan_.group, plan_.group, piece.position, plan_.window, keys_.width(), values_.width()};
    // One more vector, or rows of a power of two would crowd into a few cache sets.
    const int64_t key_stride = round_up(keys_.width(), kLanes) + kLanes,
                  value_stride = round_up(values_.width(), kLanes) + kLanes;
    float* keys = team.scratch(kBlockKeys * (key_stride + value_stride) + SoftmaxStream::floats_needed(shape));
    float* values = keys + kBlockKeys * key_stride;
    SoftmaxStream stream(shape, values + kBlockKeys * value_stride);

    for (int64_t row = 0; row < shape.rows; row++)
      widen(queries_.dtype, row_of(queries_, piece.first_token, head, row), queries_.width(), stream.query(row));
    stream.start(scale_);
    for (int64_t first = piece.key_begin; first < piece.key_end; first += kBlockKeys) {
      with_float_type(keys_.dtype, [&, key_cache = keys_, value_cache = values_]<class T>(T) {
        for_each_key(piece, first, [&](int64_t i, int64_t page, int64_t offset) {
          widen(reinterpret_cast<const T*>(key_cache.at(page, offset, head)), shape.key_width, keys + i * key_stride);
          widen(reinterpret_cast<const T*>(value_cache.at(page, offset, head)), shape.value_width,
                values + i * value_stride);
        });
      });
      Lookahead next;
      for_each_key(piece, first + kBlockKeys, [&](int64_t, int64_t page, int64_t offset) {
        next.add(keys_.at(page, offset, head), shape.key_width * keys_.item_size);
        next.add(values_.at(page, offset, head), shape.value_width * values_.item_size);
      });
      stream.absorb({keys, values, key_stride, value_stride, first, std::min(kBlockKeys, piece.key_end - first), next});
    }

    float* results = stream.finish();
    const int64_t stride = result_stride(values_.width());
    if (piece.partial_row != AttentionPlan::kWhole)
      std::copy_n(results, shape.rows * stride, partial(team, head, piece.partial_row));
    else
      for (int64_t row = 0; row < shape.rows; row++) emit(results + row * stride, piece.first_token, head, row);
  }

  void merge(const Team& team, const AttentionPlan::Merge& parts, int64_t head) const {
    const int64_t rows = parts.tokens * plan_.group, width = values_.width();
    for (int64_t row = 0; row < rows; row++) {
      float* merged = partial(team, head, parts.partial_row + row);
      for (int64_t i = 1; i < parts.count; i++) {
        float* other = partial(team, head, parts.partial_row + i * rows + row);
        const Totals a = totals_of(merged, width), b = totals_of(other, width);
        const float highest = std::max(a.highest, b.highest);
        const float fade_a = std::exp(a.highest - highest), fade_b = std::exp(b.highest - highest);
        for (int64_t c = 0; c < width; c += kLanes)
          store(merged + c, load(merged + c) * fade_a + load(other + c) * fade_b);
        totals_of(merged, width) = {highest, a.weight * fade_a + b.weight * fade_b};
      }
      emit(merged, parts.first_token, head, row);
    }
  }

  void emit(float* result, int64_t first_token, int64_t head, int64_t row) const {
    const int64_t width = values_.width();
    const float normalizer = 1.0f / totals_of(result, width).weight;
    for (int64_t c = 0; c < width; c += kLanes) store(result + c, load(result + c) * normalizer);
    narrow(result, width, out_.dtype, row_of(out_, first_token, head, row));
  }

  Tensor out_, queries_, keys_, values_;
  const AttentionPlan& plan_;
  float scale_;
};

extern "C" Object* atom_attention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values,
                                  const AttentionPlan* plan, double scale) {
  return create<PagedAttention>(out, queries, keys, values, plan, scale);
}

}  // namespace atom
