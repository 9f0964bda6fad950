#include "matmul/activations.h"

namespace atom {
namespace {

int64_t token_bytes_of(Format format, int64_t num_columns) {
  if (is_rounded(format)) {
    const int64_t num_groups = ceil_div(num_columns, kGroup) * (format == Format::rounded_twice ? 2 : 1);
    // An odd number of lines spreads the tokens over the cache's sets.
    return (ceil_div(num_groups * sizeof(RoundedGroup), kCacheLine) | 1) * kCacheLine;
  }
  const int64_t words = is_bf16(format) ? num_columns / 2 : num_columns;
  return padded_stride(words) * sizeof(float);
}

void split_evens_from_odds(float* row, int64_t count) {
  for (int64_t k = 0; k < count; k += 2 * kLanes) {
    const Vec low = load(row + k);
    const Vec high = load(row + k + kLanes);
    store(row + k, shuffle<kEvens>(low, high));
    store(row + k + kLanes, shuffle<kOdds>(low, high));
  }
}

// Writes `count` elements of each of kLanes rows as one lane of a panel.
template <class T>
void transpose_into_lanes(const void* const* rows, int64_t count, float* lanes) {
  for (int64_t k = 0; k < count; k += kLanes) {
    Vec square[kLanes];
    ATOM_UNROLL for (int i = 0; i < kLanes; i++) {
      const T* from = static_cast<const T*>(rows[i]) + k;
      square[i] = k + kLanes <= count ? load(from) : load_first(from, count - k);
    }
    transpose(square);
    ATOM_UNROLL for (int i = 0; i < kLanes; i++)
      store(lanes + (k + i) * kPanel, square[i]);
  }
}

}  // namespace

Activations::Activations(Format format, int64_t num_tokens, int64_t num_columns, Scratch& scratch)
    : format_(format),
      num_tokens_(num_tokens),
      num_columns_(num_columns),
      token_bytes_(token_bytes_of(format, num_columns)),
      data_(scratch.take<char>((is_in_panels(format) ? round_up(num_tokens, kPanel) : num_tokens) * token_bytes_)) {}

Activations::Activations(Format format, int64_t num_tokens, const Matrix& matrix, Scratch& scratch)
    : Activations(format, num_tokens, matrix.columns, scratch) {
  order_ = matrix.order.data;
}

Activations Activations::slice(int64_t first, int64_t count) const {
  Activations view = *this;
  if (gathered_) view.gathered_ += first;
  else view.data_ += first * token_bytes_;
  view.num_tokens_ = std::min(count, num_tokens_ - first);
  return view;
}

Activations Activations::gather(std::span<const int32_t> tokens) const {
  Activations view = *this;
  view.gathered_ = tokens.data();
  view.num_tokens_ = tokens.size();
  return view;
}

RowWork Activations::packing_of(const Tensor& x) const {
  return {.num_rows = num_tokens_,
          .row_size = num_columns_,
          .row_unit = tokens_per_part(),
          .tensors = {&x},
          .body = [this, &x](int64_t first, int64_t end) {
            for (int64_t part = first / tokens_per_part(); part * tokens_per_part() < end; part++)
              pack(part, x.dtype, [&](int64_t token) { return x.at(token); });
          }};
}

void Activations::pack_in_order(int64_t part, DType dtype, const void* const* sources) const {
  Scratch scratch;
  const void* rows[kLanes];
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < tokens_per_part(); i++) {
      T* row = scratch.take<T>(num_columns_);
      for (int64_t column = 0; column < num_columns_; column++) {
        const int32_t input = read<int32_t>(order_ + column * sizeof(int32_t));
        row[column] = input < 0 ? T{} : read<T>(static_cast<const T*>(sources[i]) + input);
      }
      rows[i] = row;
    }
  });
  pack_rows(part, {.first = 0, .count = num_columns_}, dtype, rows);
}

void Activations::pack_rows(int64_t part, Columns columns, DType dtype, const void* const* sources) const {
  if (is_in_panels(format_)) pack_lanes(part * kLanes, columns, dtype, sources);
  else pack_row(part, columns, dtype, sources[0]);
}

void Activations::pack_row(int64_t token, Columns columns, DType dtype, const void* source) const {
  if (is_rounded(format_)) {
    RoundedGroup* groups = row<RoundedGroup>(token) + columns.first / kGroup;
    RoundedGroup* residuals = format_ == Format::rounded_twice ? groups + ceil_div(num_columns_, kGroup) : nullptr;
    return round_groups(dtype, static_cast<const char*>(source), columns.count, groups, residuals);
  }
  if (format_ == Format::bf16_rows) {
    std::memcpy(row<bf16>(token) + columns.first, source, columns.count * sizeof(bf16));
    return;
  }
  float* to = row(token) + columns.first;
  widen(dtype, static_cast<const char*>(source), columns.count, to);
  if (format_ == Format::split_rows) split_evens_from_odds(to, columns.count);
}

void Activations::pack_lanes(int64_t first_token, Columns columns, DType dtype, const void* const* sources) const {
  const int64_t first_lane = first_token % kPanel;
  const int64_t panel_start = first_token - first_lane;
  if (format_ == Format::bf16_panels) {
    // Pairs are moved as if they were floats, whose bits a transpose leaves alone.
    return transpose_into_lanes<f32>(sources, columns.count / 2, panel(panel_start, columns.first / 2) + first_lane);
  }
  with_float_type(dtype, [&]<class T>(T) {
    transpose_into_lanes<T>(sources, columns.count, panel(panel_start, columns.first) + first_lane);
  });
}

}  // namespace atom
