// Every sum takes the rows in order, however many tokens there are.
#include "matmul/transposed.h"

#include <algorithm>

#include "runtime/scratch.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

constexpr int64_t kRowsAhead = 8;

// For one token and plain weights, read where they lie.
template <class T>
void add_stored_rows(const TransposedMatmul& matmul) {
  const int64_t ahead = kRowsAhead * matmul.matrix.row_bytes();
  float* out = matmul.out;
  for (int64_t top = 0; top < matmul.num_rows; top += kDotRows) {
    const T* rows[kDotRows];
    Vec factors[kDotRows];
    for (int r = 0; r < kDotRows; r++) {
      rows[r] = reinterpret_cast<const T*>(matmul.matrix.at(matmul.first_row + top + r, matmul.columns.first));
      factors[r] = splat(matmul.x[top + r]);
    }
    for (int64_t c = 0; c < matmul.columns.count; c += kLanes) {
      Vec total = load(out + c);
      ATOM_UNROLL for (int r = 0; r < kDotRows; r++) {
        prefetch_to_l1(rows[r] + c, ahead);
        total = multiply_add(factors[r], load(rows[r] + c), total);
      }
      store(out + c, total);
    }
  }
}

// Adds `num_rows` rows of float32, whose factors for the first token start at `x`.
void add_rows(const TransposedMatmul& matmul, Vectors rows, int64_t num_rows, const float* x) {
  constexpr int64_t kVectors = 4;
  const int64_t num_columns = round_up(matmul.columns.count, kLanes);
  for (int64_t c = 0; c < num_columns; c += kVectors * kLanes)
    for (int64_t token = 0; token < matmul.num_tokens; token += kDotInputs)
      with_count<kVectors>((num_columns - c) / kLanes, [&](auto vectors) {
        with_count<kDotInputs>(matmul.num_tokens - token, [&](auto inputs) {
          float* out = matmul.out + token * matmul.out_stride + c;
          const Scalars factors{.data = x + token * matmul.x_stride, .row_stride = matmul.x_stride};
          OuterTile<inputs, vectors> tile;
          tile.load_from(out, matmul.out_stride);
          tile.add(factors, {.data = rows.data + c, .stride = rows.stride}, num_rows);
          tile.store_to(out, matmul.out_stride);
        });
      });
}

void add_dequantized_rows(const TransposedMatmul& matmul) {
  const Matrix& matrix = matmul.matrix;
  const int64_t rows_at_a_time = matmul.num_tokens <= kDotInputs ? 8 : 32;
  const int64_t stride = padded_stride(matmul.columns.count);
  Scratch scratch;
  float* weights = scratch.floats(rows_at_a_time * stride);
  for (int64_t top = 0; top < matmul.num_rows; top += rows_at_a_time) {
    const int64_t num_rows = std::min(rows_at_a_time, matmul.num_rows - top);
    for (int64_t r = 0; r < num_rows; r++) {
      const int64_t row = matmul.first_row + top + r;
      for (int64_t byte = 0; byte < matrix.bytes_of(matmul.columns.count); byte += kCacheLine)
        prefetch_to_l1(matrix.at(row, matmul.columns.first), kRowsAhead * matrix.row_bytes() + byte);
      matrix.dequantize_row(row, matmul.columns.first, matmul.columns.count, weights + r * stride);
    }
    add_rows(matmul, {.data = weights, .stride = stride}, num_rows, matmul.x + top);
  }
}

}  // namespace

void multiply_transposed(const TransposedMatmul& matmul) {
  const Matrix& matrix = matmul.matrix;
  for (int64_t token = 0; token < matmul.num_tokens; token++)
    std::fill_n(matmul.out + token * matmul.out_stride, round_up(matmul.columns.count, kLanes), 0.0f);
  const bool in_whole_tiles = matmul.columns.count % kLanes == 0 && matmul.num_rows % kDotRows == 0;
  if (matmul.num_tokens == 1 && matrix.encoding().is_plain() && in_whole_tiles)
    with_float_type(matrix.weight.dtype, [&]<class T>(T) { add_stored_rows<T>(matmul); });
  else add_dequantized_rows(matmul);
}

}  // namespace atom
