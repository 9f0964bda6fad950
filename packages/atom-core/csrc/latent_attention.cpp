// MLA over a paged cache of latents, in its absorbed and its expanded form.
#include "attention.h"
#include "latent_plan.h"
#include "matmul.h"
#include "softmax_stream.h"
#include "sparse_attention.h"

namespace atom {

class LatentAttention final : public Op {
 public:
  LatentAttention(const Tensor& out, const Tensor& queries, const Tensor& cache, const Matrix* up, int64_t matrices,
                  const LatentPlan* plan, double scale, const Tensor& selected)
      : out_(out),
        queries_(queries),
        cache_(cache),
        selected_(selected),
        plan_(*plan),
        shape_(plan->shape),
        scale_(scale),
        latent_stride_(padded_stride(shape_.rank + shape_.rope)) {
    queries.expect_floats("queries", {kAny, shape_.heads, shape_.nope + shape_.rope});
    out.expect_floats("out", {queries.shape[0], shape_.heads, shape_.value});
    cache.expect_floats("cache", {kAny, plan->page_size, 1, shape_.rank + shape_.rope});
    require(matrices == 1 && !up->bias, "MLA takes one up-projection, with no bias");
    up->check("up-projection", shape_.heads * (shape_.nope + shape_.value), shape_.rank);
    up_ = *up;
    require(bool(selected) == (plan->longest_dense > 0), "a selection and a sparse plan go together");
    if (selected) selected.expect_integers("selected", {queries.shape[0], plan->longest_dense});
  }

  int64_t shared_floats() const override {
    return latent_floats() + PagedAttention::partial_floats(plan_, shape_.rank);
  }

  void run(Team& team) const override {
    plan_.check_fits(queries_.shape[0], cache_);
    for (int64_t first = 0, end = plan_.absorbed_tokens.size(); first < end; first += per_pass())
      run_absorbed(team, first, std::min(per_pass(), end - first));
    const int64_t spans = plan_.expanded_spans.size();
    if (spans)
      team.for_each(spans * shape_.heads,
                    [&](int64_t item) { attend_expanded(team, plan_.expanded_spans[item % spans], item / spans); });
    clear_padding(team, out_, plan_);
  }

 private:
  static constexpr int64_t kTokenRun = 128;              // absorbed tokens in one item of work
  static constexpr int64_t kChunkKeys = 4 * kBlockKeys;  // context expanded at a time
  static constexpr int64_t kStreamRows = 96;
  static constexpr int64_t kWidenedRows = 32;

  // A sparse plan absorbs whole prompts, which would not fit at once.
  int64_t per_pass() const {
    return std::min<int64_t>(plan_.absorbed_tokens.size(), selected_ ? kTokenRun : INT64_MAX);
  }
  int64_t latent_floats() const { return per_pass() * shape_.heads * latent_stride_; }
  int64_t key_row(int64_t head) const { return head * (shape_.nope + shape_.value); }
  int64_t value_row(int64_t head) const { return key_row(head) + shape_.nope; }

  // A head's query in the latent space, and later its result there.
  float* latent(const Team& team, int64_t token, int64_t head) const {
    return team.shared() + (head * per_pass() + token % per_pass()) * latent_stride_;
  }

  void run_absorbed(Team& team, int64_t start, int64_t tokens) const {
    const int64_t runs = ceil_div(tokens, kTokenRun);
    auto for_each_run = [&](auto body) {
      team.for_each(shape_.heads * runs, [&](int64_t item) {
        const int64_t first = item % runs * kTokenRun;
        (this->*body)(team, item / runs, start + first, std::min(kTokenRun, tokens - first));
      });
    };
    const Tensor queries{reinterpret_cast<char*>(team.shared()),
                         DType::float32,
                         sizeof(float),
                         3,
                         {tokens, shape_.heads, cache_.width()},
                         {latent_stride_, per_pass() * latent_stride_, 1}};
    Tensor results = queries, values = cache_;
    results.shape[2] = values.shape[3] = shape_.rank;

    for_each_run(&LatentAttention::absorb_queries);
    if (selected_)
      SparseAttention{{}, Rows("cache", cache_, &plan_, kAny), 0, selected_, {}, scale_}.run(
          team, results, queries, tokens, &plan_.absorbed_tokens[start]);
    else PagedAttention{results, queries, cache_, values, {}, plan_, scale_}.run(team, team.shared() + latent_floats());
    for_each_run(&LatentAttention::project_values);
  }

  // latent = query times the head's key rows, which is a sum of those rows and so needs no transposed copy of them.
  void absorb_queries(const Team& team, int64_t head, int64_t first, int64_t tokens) const {
    const int64_t query_stride = padded_stride(queries_.width());
    float* queries = team.scratch(tokens * query_stride + kWidenedRows * padded_stride(shape_.rank));
    for (int64_t i = 0; i < tokens; i++)
      widen(queries_.dtype, queries_.at(plan_.absorbed_tokens[first + i], head), queries_.width(),
            queries + i * query_stride);

    float* sums = latent(team, first, head);
    std::fill_n(sums, tokens * latent_stride_, 0.0f);
    if (tokens == 1 && up_.encoding == Encoding::plain && shape_.rank % kLanes == 0 && shape_.nope % kDotRows == 0)
      with_float_type(up_.weight.dtype, [&]<class T>(T) { add_stored_rows<T>(head, queries, sums); });
    else add_widened_rows(head, queries, query_stride, tokens, queries + tokens * query_stride, sums);
    for (int64_t i = 0; i < tokens; i++)
      std::copy_n(queries + i * query_stride + shape_.nope, shape_.rope, sums + i * latent_stride_ + shape_.rank);
  }

  // Both take rows that lie far apart, each continuing a sequential stream, as a matrix product does.
  template <class T>
  void add_stored_rows(int64_t head, const float* query, float* sums) const {
    const int64_t span = shape_.nope / kDotRows, rank = shape_.rank;
    for (int64_t top = 0; top < span; top++) {
      const T* rows[kDotRows];
      Vec factors[kDotRows];
      for (int r = 0; r < kDotRows; r++) {
        rows[r] = reinterpret_cast<const T*>(up_.at(key_row(head) + top + r * span));
        factors[r] = splat(query[top + r * span]);
      }
      for (int64_t c = 0; c < rank; c += kLanes) {
        Vec total = load(sums + c);
        ATOM_UNROLL for (int r = 0; r < kDotRows; r++)
          total += factors[r] * load(rows[r] + c);
        store(sums + c, total);
      }
    }
  }

  void add_widened_rows(int64_t head, const float* queries, int64_t query_stride, int64_t tokens, float* wide,
                        float* sums) const {
    constexpr int64_t kVectors = 4;
    const int64_t rank = round_up(shape_.rank, kLanes), wide_stride = padded_stride(shape_.rank);
    const int64_t span = ceil_div(shape_.nope, tokens <= kDotInputs ? kDotRows : kWidenedRows);
    for (int64_t top = 0; top < span; top++) {
      const int64_t rows = ceil_div(shape_.nope - top, span);
      for (int64_t r = 0; r < rows; r++) {
        const int64_t row = key_row(head) + top + r * span;
        if (top + 1 < span)
          for (int64_t byte = 0; byte < up_.bytes_of(shape_.rank); byte += kCacheLine)
            prefetch<3>(up_.at(row + 1), byte);
        up_.widen_row(row, 0, shape_.rank, wide + r * wide_stride);
      }
      for (int64_t c = 0; c < rank; c += kVectors * kLanes)
        for (int64_t i = 0; i < tokens; i += kDotInputs)
          with_count<kVectors>((rank - c) / kLanes, [&](auto vectors) {
            with_count<kDotInputs>(tokens - i, [&](auto inputs) {
              OuterTile<inputs, vectors> tile;
              tile.load_from(sums + i * latent_stride_ + c, latent_stride_);
              tile.add(queries + i * query_stride + top, query_stride, span, wide + c, wide_stride, rows);
              tile.store_to(sums + i * latent_stride_ + c, latent_stride_);
            });
          });
    }
  }

  // Straight into the caller's buffer.
  void project_values(const Team& team, int64_t head, int64_t first, int64_t tokens) const {
    Packed x(nullptr, tokens, shape_.rank);
    x.data = team.scratch(x.floats() + tile_floats(tokens) + multiply_scratch_floats(tokens));
    for (int64_t part = 0; part < x.parts(); part++)
      x.pack(part, DType::float32,
             [&](int64_t i) { return reinterpret_cast<const char*>(latent(team, first + i, head)); });
    project(x, value_row(head), shape_.value, x.data + x.floats(), out_.dtype,
            [&](int64_t i, int64_t channel) { return out_.at(plan_.absorbed_tokens[first + i], head, channel); });
  }

  template <class Place>
  void project(const Packed& x, int64_t first_row, int64_t rows, float* scratch, DType dtype, Place&& place) const {
    for (int64_t row = 0; row < rows; row += kBlockRows) {
      const int64_t count = std::min(kBlockRows, rows - row);
      multiply(up_, first_row + row, count, x, scratch, scratch + tile_floats(x.tokens));
      for (int64_t i = 0; i < x.tokens; i++) narrow(scratch + i * kBlockRows, count, dtype, place(i, row));
    }
  }

  void attend_expanded(const Team& team, const AttentionPlan::Piece& span, int64_t head) const {
    const int64_t key_width = queries_.width(), key_stride = padded_stride(key_width + kLanes),
                  value_stride = padded_stride(shape_.value);
    auto stream_shape = [&](int64_t row) {
      return SoftmaxStream::Shape{
          std::min(kStreamRows, span.tokens - row), 1, span.position + row, 0, key_width, shape_.value};
    };
    const int64_t stream_floats = round_up(SoftmaxStream::floats_needed(stream_shape(0)), kLanes);
    const int64_t packed_floats = Packed(nullptr, kChunkKeys, shape_.rank).floats();
    const int64_t work_floats = packed_floats + tile_floats(kChunkKeys) + multiply_scratch_floats(kChunkKeys);
    float* keys = team.scratch(kChunkKeys * (key_stride + value_stride) + work_floats +
                               ceil_div(span.tokens, kStreamRows) * stream_floats);
    float *values = keys + kChunkKeys * key_stride, *work = values + kChunkKeys * value_stride;
    auto stream_at = [&](int64_t row) {
      return SoftmaxStream(stream_shape(row), work + work_floats + row / kStreamRows * stream_floats);
    };

    for (int64_t row = 0; row < span.tokens; row += kStreamRows) {
      SoftmaxStream stream = stream_at(row);
      for (int64_t r = 0; r < stream_shape(row).rows; r++)
        widen(queries_.dtype, queries_.at(span.first_token + row + r, head), key_width, stream.query(r));
      stream.start(scale_);
    }

    for (int64_t first = 0; first < span.key_end; first += kChunkKeys) {
      const int64_t count = std::min(kChunkKeys, span.key_end - first);
      const char* latents[kChunkKeys];
      plan_.for_each_key(span, first, count,
                         [&](int64_t i, int64_t page, int64_t offset) { latents[i] = cache_.at(page, offset); });
      const Packed x(work, count, shape_.rank);
      for (int64_t part = 0; part < x.parts(); part++)
        x.pack(part, cache_.dtype, [&](int64_t i) { return latents[i]; });
      auto rows_at = [](float* rows, int64_t stride) {
        return [=](int64_t i, int64_t channel) { return reinterpret_cast<char*>(rows + i * stride + channel); };
      };
      project(x, key_row(head), shape_.nope, work + packed_floats, DType::float32, rows_at(keys, key_stride));
      project(x, value_row(head), shape_.value, work + packed_floats, DType::float32, rows_at(values, value_stride));
      for (int64_t i = 0; i < count; i++) {
        float* key = keys + i * key_stride;
        widen(cache_.dtype, latents[i] + shape_.rank * cache_.item_size, shape_.rope, key + shape_.nope);
        store(key + key_width, Vec{});
      }

      Lookahead nothing;
      for (int64_t row = 0; row < span.tokens; row += kStreamRows) {
        SoftmaxStream stream = stream_at(row);
        for (int64_t i = 0; i < count && first + i < span.position + row + kStreamRows; i += kBlockKeys)
          stream.absorb({keys + i * key_stride, values + i * value_stride, key_stride, value_stride, first + i,
                         std::min(kBlockKeys, count - i), nothing});
      }
    }

    for (int64_t row = 0; row < span.tokens; row += kStreamRows) {
      float* results = stream_at(row).finish();
      for (int64_t r = 0; r < stream_shape(row).rows; r++)
        write_normalized(results + r * result_stride(shape_.value), shape_.value, out_.dtype,
                         out_.at(span.first_token + row + r, head));
    }
  }

  Tensor out_, queries_, cache_, selected_;
  Matrix up_;
  const LatentPlan& plan_;
  LatentShape shape_;
  float scale_;
  int64_t latent_stride_;
};

extern "C" Object* atom_latent_attention(const Tensor& out, const Tensor& queries, const Tensor& cache,
                                         const Matrix* up, int64_t matrices, const LatentPlan* plan, double scale,
                                         const Tensor& selected) {
  return create<LatentAttention>(out, queries, cache, up, matrices, plan, scale, selected);
}

}  // namespace atom
