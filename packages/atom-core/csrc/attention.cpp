#include "attention.h"

#include <cmath>

#include "softmax_stream.h"

namespace atom {
namespace {

class PieceRunner : PagedAttention {
 public:
  PieceRunner(const PagedAttention& attention, float* partials) : PagedAttention(attention), partials_(partials) {}

  void attend(const Team& team, const AttentionPlan::Piece& piece, int64_t head) const {
    const SoftmaxStream::Shape shape{
        piece.tokens * plan.group, plan.group, piece.position, plan.window, keys.width(), values.width()};
    const bool values_in_keys = values.data == keys.data && values.width() <= keys.width() &&
                                std::equal(keys.stride, keys.stride + 3, values.stride);
    const int64_t key_stride = padded_stride(keys.width()),
                  value_stride = values_in_keys ? key_stride : padded_stride(values.width());
    const int64_t block_floats = kBlockKeys * (key_stride + (values_in_keys ? 0 : value_stride));
    float* wide_keys = team.scratch(block_floats + SoftmaxStream::floats_needed(shape));
    float* wide_values = values_in_keys ? wide_keys : wide_keys + kBlockKeys * key_stride;
    SoftmaxStream stream(shape, wide_keys + block_floats);

    for (int64_t row = 0; row < shape.rows; row++)
      widen(queries.dtype, row_of(queries, piece.first_token, head, row), queries.width(), stream.query(row));
    stream.start(scale);
    for (int64_t first = piece.key_begin; first < piece.key_end; first += kBlockKeys) {
      const int64_t count = std::min(kBlockKeys, piece.key_end - first);
      StoredBlock block;
      block.first = first, block.count = count;
      plan.for_each_key(piece, first, count, [&](int64_t i, int64_t page, int64_t offset) {
        block.keys[i] = keys.at(page, offset, head), block.values[i] = values.at(page, offset, head);
      });
      Lookahead next;
      plan.for_each_key(piece, first + count, std::min(kBlockKeys, piece.key_end - first - count),
                        [&](int64_t, int64_t page, int64_t offset) {
                          next.add(keys.at(page, offset, head), shape.key_width * keys.item_size);
                          if (!values_in_keys)
                            next.add(values.at(page, offset, head), shape.value_width * values.item_size);
                        });
      if (stream.few_rows() && shape.key_width % kLanes == 0 && shape.value_width % kLanes == 0) {
        stream.absorb(block, keys.dtype, next);
        continue;
      }
      with_float_type(keys.dtype, [&]<class T>(T) {
        for (int64_t i = 0; i < count; i++) {
          widen(reinterpret_cast<const T*>(block.keys[i]), shape.key_width, wide_keys + i * key_stride);
          if (!values_in_keys)
            widen(reinterpret_cast<const T*>(block.values[i]), shape.value_width, wide_values + i * value_stride);
        }
      });
      stream.absorb({wide_keys, wide_values, key_stride, value_stride, first, count, next});
    }

    float* results = stream.finish();
    const int64_t stride = result_stride(values.width());
    if (piece.partial_row != AttentionPlan::kWhole)
      std::copy_n(results, shape.rows * stride, partial(head, piece.partial_row));
    else
      for (int64_t row = 0; row < shape.rows; row++) emit(results + row * stride, piece.first_token, head, row);
  }

  void merge(const AttentionPlan::Merge& parts, int64_t head) const {
    const int64_t rows = parts.tokens * plan.group, width = values.width();
    for (int64_t row = 0; row < rows; row++) {
      float* merged = partial(head, parts.partial_row + row);
      for (int64_t i = 1; i < parts.count; i++) {
        float* other = partial(head, parts.partial_row + i * rows + row);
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

 private:
  char* row_of(const Tensor& tensor, int64_t first_token, int64_t head, int64_t row) const {
    return tensor.at(first_token + row / plan.group, head * plan.group + row % plan.group);
  }

  float* partial(int64_t head, int64_t row) const {
    return partials_ + (head * plan.partial_rows + row) * result_stride(values.width());
  }

  void emit(float* result, int64_t first_token, int64_t head, int64_t row) const {
    write_normalized(result, values.width(), out.dtype, row_of(out, first_token, head, row), sinks,
                     head * plan.group + row % plan.group);
  }

  float* partials_;
};

class Attention final : public Op {
 public:
  Attention(const PagedAttention& attention) : attention_(attention) { attention.check(); }

  int64_t shared_floats() const override {
    return PagedAttention::partial_floats(attention_.plan, attention_.values.width());
  }

  void run(Team& team) const override {
    attention_.plan.check_fits(attention_.queries.shape[0], attention_.keys);
    attention_.run(team, team.shared());
    clear_padding(team, attention_.out, attention_.plan);
  }

 private:
  PagedAttention attention_;
};

// The keys are one page, and the queries stand after the last of them.
class FullAttention final : public Op {
 public:
  FullAttention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values, double scale)
      : plan_(queries.shape[1], keys.shape[2], keys.shape[1], 0, 1),
        attention_{out, queries, keys, values, {}, plan_, float(scale)} {
    constexpr int64_t kPieceRows = 256;
    attention_.check();
    require(keys.shape[0] == 1, "keys must be one sequence");
    const int64_t tokens = queries.shape[0], count = keys.shape[1], each = ceil_div(kPieceRows, plan_.group);
    plan_.pages = {0};
    for (int64_t first = 0; first < tokens; first += each)
      plan_.pieces.push_back({first, std::min(each, tokens - first), count, 0, count, 0, AttentionPlan::kWhole, 0});
  }

  void run(Team& team) const override { attention_.run(team, nullptr); }

 private:
  AttentionPlan plan_;
  PagedAttention attention_;
};

}  // namespace

void PagedAttention::check() const {
  keys.expect_floats("keys", {kAny, plan.page_size, plan.kv_heads, kAny});
  values.expect_floats("values", {keys.shape[0], plan.page_size, plan.kv_heads, kAny});
  require(keys.dtype == values.dtype, "keys and values must have the same dtype");
  queries.expect_floats("queries", {kAny, plan.kv_heads * plan.group, keys.width()});
  out.expect_floats("out", {queries.shape[0], queries.shape[1], values.width()});
  if (sinks) sinks.expect_floats("sinks", {queries.shape[1]});
}

int64_t PagedAttention::partial_floats(const AttentionPlan& plan, int64_t value_width) {
  return plan.kv_heads * plan.partial_rows * result_stride(value_width);
}

void PagedAttention::run(Team& team, float* partials) const {
  const PieceRunner runner(*this, partials);
  const int64_t pieces = plan.pieces.size(), merges = plan.merges.size();
  team.for_each(pieces * plan.kv_heads,
                [&](int64_t item) { runner.attend(team, plan.pieces[item % pieces], item / pieces); });
  if (merges)
    team.for_each(merges * plan.kv_heads,
                  [&](int64_t item) { runner.merge(plan.merges[item % merges], item / merges); });
}

void clear_padding(Team& team, const Tensor& out, const AttentionPlan& plan) {
  const int64_t heads = out.shape[1], rows = (out.shape[0] - plan.real_tokens) * heads;
  if (rows)
    team.for_each_row(rows, [&](int64_t row) {
      std::memset(out.at(plan.real_tokens + row / heads, row % heads), 0, out.width() * out.item_size);
    });
}

extern "C" Object* atom_full_attention(const Tensor& out, const Tensor& queries, const Tensor& keys,
                                       const Tensor& values, double scale) {
  return create<FullAttention>(out, queries, keys, values, scale);
}

extern "C" Object* atom_attention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values,
                                  const AttentionPlan* plan, double scale, const Tensor& sinks) {
  return create<Attention>(PagedAttention{out, queries, keys, values, sinks, *plan, float(scale)});
}

}  // namespace atom
