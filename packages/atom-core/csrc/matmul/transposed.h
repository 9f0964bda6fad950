// A matmul with the transpose of some rows of a matrix, as absorbed MLA needs.
#pragma once

#include "matmul/activations.h"
#include "matmul/matrix.h"

namespace atom {

// out[token] = the sum of x[token][r] * matrix[first_row + r], for r below num_rows. It is a sum of whole rows, and so
// needs no transposed copy of them. A row of `out` has room for the `columns`, padded to whole vectors.
struct TransposedMatmul {
  const Matrix& matrix;
  int64_t first_row, num_rows;
  Columns columns;  // of the matrix. Unless its weights are plain, they start a vector.
  int64_t num_tokens;
  const float* x;
  int64_t x_stride;
  float* out;
  int64_t out_stride;
};

void multiply_transposed(const TransposedMatmul& matmul);

}  // namespace atom
