// Activations times a weight matrix. Dense layers, experts and MLA all multiply in these three steps:
//
//   1. choose_microkernel looks at the matrix, the dtype and the number of tokens.
//   2. The activations are packed, once, in that microkernel's format.
//   3. Threads each multiply a block of the matrix's rows by the activations, into Results of float32.
#pragma once

#include "matmul/activations.h"
#include "matmul/matrix.h"

namespace atom {

// [tokens][rows of a block]. Tokens are padded to a whole vector, and rows to whole strips.
class Results {
 public:
  Results(int64_t num_tokens, int64_t num_rows, Scratch& scratch)
      : stride_(round_up(num_rows, kStripRows)), data_(scratch.floats(round_up(num_tokens, kLanes) * stride_)) {}

  float* row(int64_t token) const { return data_ + token * stride_; }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  float* data_;
};

// The block that a thread will probably take next, so that it can be prefetched. Without a matrix: the rows that
// follow.
struct Upcoming {
  const Matrix* matrix = nullptr;
  int64_t first_row = 0;
};

// out.row(token)[r] = x[token] . matrix[first_row + r], for r below num_rows.
struct Matmul {
  const Matrix& matrix;
  int64_t first_row, num_rows;
  const Activations& x;
  Results out;
  Upcoming upcoming = {};
};

// What a microkernel is chosen for.
struct Request {
  const Matrix& matrix;
  DType x_dtype;
  int64_t num_tokens;
  bool for_logits = false;  // no later layer evens out their errors, so activations keep more than 8 bits
};

// The blocks that suit a microkernel: `best` rows, or for a large team fewer, in multiples of `unit`.
struct BlockRows {
  int64_t best, unit;
};

struct Microkernel {
  Format format;
  BlockRows block_rows;
  void (*multiply)(const Matmul& matmul);
};

const Microkernel& choose_microkernel(const Request& request);

// Also adds the matrix's bias.
void multiply(const Microkernel& kernel, const Matmul& matmul);

}  // namespace atom
