#include "matmul/activations.h"

#include "matmul/pair_strips.h"
#include "matmul/segments.h"

namespace atom {
namespace {

int64_t token_bytes_of(Format format, int64_t num_columns) {
  if (is_rounded(format)) {
    const int64_t num_groups = ceil_div(num_columns, kGroup) * (format == Format::rounded_twice ? 2 : 1);
    // An odd number of lines spreads the tokens over the cache's sets.
    return (ceil_div(num_groups * sizeof(RoundedGroup), kCacheLine) | 1) * kCacheLine;
  }
  if (format == Format::shorts) return padded_stride(PairStrips::words_of(num_columns)) * sizeof(float);
  const int64_t words = is_bf16(format) ? num_columns / 2 : num_columns;
  return padded_stride(words) * sizeof(float);
}

// The vector of Format::split_rows that starts at `k`.
template <class T>
ATOM_INLINE Vec load_split(const T* row, int64_t k) {
  const T* both = row + k / (2 * kLanes) * (2 * kLanes);
  const Vec low = load(both);
  const Vec high = load(both + kLanes);
  return k & kLanes ? shuffle<kOdds>(low, high) : shuffle<kEvens>(low, high);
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
  if (format_ == Format::shorts) {
    require(columns.count == num_columns_, "a row of 16-bit integers must be packed whole");
    float* words = row(token);
    words[PairStrips::words_of(num_columns_)] =
        round_to_shorts(dtype, static_cast<const char*>(source), num_columns_, words);
    return;
  }
  if (format_ == Format::bf16_rows) {
    // Not by whole vectors: another thread may be packing the next columns.
    bf16* values = row<bf16>(token);
    const int64_t end = columns.first + columns.count;
    std::memcpy(values + columns.first, source, columns.count * sizeof(bf16));
    if (end == num_columns_) std::fill(values + end, values + round_up(end, 2 * kLanes), bf16{});
    return;
  }
  float* to = row(token) + columns.first;
  if (format_ == Format::rows) return widen(dtype, static_cast<const char*>(source), columns.count, to);
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t k = 0; k < columns.count; k += kLanes) store(to + k, load_split(static_cast<const T*>(source), k));
  });
}

// `load_words(i, k)` is the vector of token i that starts k after the first of `words`.
template <class Load>
void Activations::transpose_into_lanes(int64_t first_token, Columns words, Load&& load_words) const {
  const int64_t first_lane = first_token % kPanel;
  const int64_t num_words = is_bf16(format_) ? num_columns_ / 2 : num_columns_;
  for (int64_t k = 0; k < words.count; k += kLanes) {
    Vec square[kLanes];
    ATOM_UNROLL for (int i = 0; i < kLanes; i++)
      square[i] = load_words(i, k);
    transpose(square);
    const int64_t word = words.first + k;
    const Places places = format_ == Format::amx_panels ? Places{word, 1} : places_of_vector(word, num_words);
    float* lanes = panel(first_token - first_lane, places.first) + first_lane;
    ATOM_UNROLL for (int i = 0; i < kLanes; i++)
      store(lanes + i * places.step * kPanel, square[i]);
  }
}

void Activations::pack_lanes(int64_t first_token, Columns columns, DType dtype, const void* const* sources) const {
  auto pack_words = [&]<class T>(T, Columns words) {
    transpose_into_lanes(first_token, words, [&](int i, int64_t k) {
      return load_up_to(static_cast<const T*>(sources[i]) + k, words.count - k);
    });
  };
  // Pairs are moved as if they were floats, whose bits a transpose leaves alone.
  if (is_bf16(format_)) return pack_words(f32{}, {.first = columns.first / 2, .count = columns.count / 2});
  with_float_type(dtype, [&]<class T>(T) {
    if (format_ == Format::panels) return pack_words(T{}, columns);
    transpose_into_lanes(first_token, columns,
                         [&](int i, int64_t k) { return load_split(static_cast<const T*>(sources[i]), k); });
  });
}

}  // namespace atom
