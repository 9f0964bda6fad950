// Both ways here take rows that lie far apart, each continuing a sequential read, as SpreadRows does.
#include "products/transposed.h"

#include <algorithm>

#include "runtime/scratch.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

// For one token and plain weights, read where they lie.
template <class T>
void add_stored_rows(const TransposedProduct& product) {
  const int64_t spacing = product.num_rows / kDotRows;
  const int64_t num_columns = product.columns.count;
  float* out = product.out;
  for (int64_t top = 0; top < spacing; top++) {
    const T* rows[kDotRows];
    Vec factors[kDotRows];
    for (int r = 0; r < kDotRows; r++) {
      rows[r] =
          reinterpret_cast<const T*>(product.matrix.at(product.first_row + top + r * spacing, product.columns.first));
      factors[r] = splat(product.x[top + r * spacing]);
    }
    for (int64_t c = 0; c < num_columns; c += kLanes) {
      Vec total = load(out + c);
      ATOM_UNROLL for (int r = 0; r < kDotRows; r++)
        total += factors[r] * load(rows[r] + c);
      store(out + c, total);
    }
  }
}

// Adds `num_rows` rows of float32, whose factors for the first token start at `x` and lie `x_step` apart.
void add_rows(const TransposedProduct& product, Vectors rows, int64_t num_rows, const float* x, int64_t x_step) {
  constexpr int64_t kVectors = 4;
  const int64_t num_columns = round_up(product.columns.count, kLanes);
  for (int64_t c = 0; c < num_columns; c += kVectors * kLanes)
    for (int64_t token = 0; token < product.num_tokens; token += kDotInputs)
      with_count<kVectors>((num_columns - c) / kLanes, [&](auto vectors) {
        with_count<kDotInputs>(product.num_tokens - token, [&](auto inputs) {
          float* out = product.out + token * product.out_stride + c;
          const Scalars factors{.data = x + token * product.x_stride, .row_stride = product.x_stride, .step = x_step};
          OuterTile<inputs, vectors> tile;
          tile.load_from(out, product.out_stride);
          tile.add(factors, {.data = rows.data + c, .stride = rows.stride}, num_rows);
          tile.store_to(out, product.out_stride);
        });
      });
}

void add_dequantized_rows(const TransposedProduct& product) {
  const Matrix& matrix = product.matrix;
  const int64_t rows_at_a_time = product.num_tokens <= kDotInputs ? kDotRows : 32;
  const int64_t spacing = ceil_div(product.num_rows, rows_at_a_time);
  const int64_t stride = padded_stride(product.columns.count);
  Scratch scratch;
  float* weights = scratch.floats(rows_at_a_time * stride);
  for (int64_t top = 0; top < spacing; top++) {
    const int64_t num_rows = ceil_div(product.num_rows - top, spacing);
    for (int64_t r = 0; r < num_rows; r++) {
      const int64_t row = product.first_row + top + r * spacing;
      if (top + 1 < spacing)
        for (int64_t byte = 0; byte < matrix.bytes_of(product.columns.count); byte += kCacheLine)
          prefetch_to_l1(matrix.at(row + 1, product.columns.first), byte);
      matrix.dequantize_row(row, product.columns.first, product.columns.count, weights + r * stride);
    }
    add_rows(product, {.data = weights, .stride = stride}, num_rows, product.x + top, spacing);
  }
}

}  // namespace

void multiply_transposed(const TransposedProduct& product) {
  const Matrix& matrix = product.matrix;
  for (int64_t token = 0; token < product.num_tokens; token++)
    std::fill_n(product.out + token * product.out_stride, round_up(product.columns.count, kLanes), 0.0f);
  const bool in_whole_tiles = product.columns.count % kLanes == 0 && product.num_rows % kDotRows == 0;
  if (product.num_tokens == 1 && matrix.encoding == ATOM_ENCODING_PLAIN && in_whole_tiles)
    with_float_type(matrix.weight.dtype, [&]<class T>(T) { add_stored_rows<T>(product); });
  else add_dequantized_rows(product);
}

}  // namespace atom
