// The layout into which an encoder's unquantized matrices are repacked. A word is two consecutive columns in 16 bits
// each, which one instruction multiplies in the time of one float32. A strip is [words][kStripRows], and then a scale
// for each of its rows.
//
// As in strips.h a lane is a row, so a token's products are summed in the order of the columns however many tokens
// there are. That spares a large matmul the partial sums of segments.h, and every transpose.
//
// bfloat16 stays as it is. float32 and float16 would lose three bits in it, so they become integers, as their inputs
// do.
#pragma once

#include "matmul/activations.h"

namespace atom {

// Rounds a row to 16-bit integers, which zeros pad to whole vectors, and returns their scale. That makes the row's
// length just so large that no dot product of two rows can overflow. It is NaN if anything is not finite.
float round_to_shorts(DType dtype, const char* from, int64_t count, float* words);

class PairStrips {
 public:
  // Whether this build, on this CPU, gains by them.
  static bool suit(const Matrix& matrix);
  // Of a row, which zeros pad to whole vectors.
  static constexpr int64_t words_of(int64_t num_columns) { return ceil_div(num_columns, 2 * kLanes) * kLanes; }

  explicit PairStrips(const Matrix& matrix) : matrix_(matrix) {}

  // Raises unless `matrix.packed` holds what this build would write.
  void check() const;
  // Writes a strip from the matrix's rows.
  void pack(int64_t strip) const;

  // As `multiply`, but the sums are rounded on their way from the registers to `out`, which has 16 bits. Its tokens
  // lie `token_bytes` apart.
  void multiply_to_halves(int64_t first_row, int64_t num_rows, const Activations& x, DType dtype, char* out,
                          int64_t token_bytes) const;

  int64_t num_words() const { return words_of(matrix_.columns); }
  int64_t num_strips() const { return ceil_div(matrix_.rows(), kStripRows); }
  int64_t strip_bytes() const { return (num_words() + 1) * kStripRows * sizeof(float); }
  int64_t total_bytes() const { return kHeaderBytes + num_strips() * strip_bytes(); }
  float* at(int64_t strip) const {
    return reinterpret_cast<float*>(matrix_.packed.data + kHeaderBytes + strip * strip_bytes());
  }

 private:
  static constexpr int64_t kHeaderBytes = kCacheLine;

  int64_t signature() const { return matrix_.columns << 32 | kLanes << 8 | matrix_.weight.dtype; }

  const Matrix& matrix_;
};

}  // namespace atom
