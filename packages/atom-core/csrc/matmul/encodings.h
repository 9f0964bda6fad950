// What the codes of each encoding are. ENCODINGS in kernels/matrix.py defines them.
#pragma once

#include <array>

#include "runtime/boundary.h"

namespace atom {

struct EncodingSpec {
  int64_t stored_bits;  // of a code in a row
  int64_t code_bits;    // that count
  int64_t centre = 0;   // the value of the middle code, from which the kernels count
};

inline EncodingSpec spec_of(const AtomMatrix& matrix) {
  switch (matrix.encoding) {
    case ATOM_ENCODING_PLAIN:
      return {.stored_bits = 8 * matrix.weight.item_size, .code_bits = 8 * matrix.weight.item_size};
    case ATOM_ENCODING_FP8:
    case ATOM_ENCODING_INT8:
    case ATOM_ENCODING_OFFSET_INT8:
      return {.stored_bits = 8, .code_bits = 8};
    case ATOM_ENCODING_OFFSET_INT4:
    case ATOM_ENCODING_FP4:
    case ATOM_ENCODING_NONLINEAR4:
      return {.stored_bits = 4, .code_bits = 4};
    case ATOM_ENCODING_UINT4:
      return {.stored_bits = 4, .code_bits = 4, .centre = 8};
    case ATOM_ENCODING_UINT5:
      return {.stored_bits = 8, .code_bits = 5, .centre = 16};
    case ATOM_ENCODING_OFFSET_INT5:
      return {.stored_bits = 8, .code_bits = 5};
    case ATOM_ENCODING_OFFSET_INT6:
      return {.stored_bits = 8, .code_bits = 6};
  }
  fail(int(matrix.encoding), " is not a known weight encoding");
}

using Levels = std::array<int8_t, 16>;
constexpr Levels kDoubledFp4Levels{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr Levels kNonlinearLevels{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

}  // namespace atom
