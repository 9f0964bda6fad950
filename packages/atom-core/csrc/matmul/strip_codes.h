// Chooses the codes into which a matrix is repacked.
#pragma once

#include "matmul/codebook.h"
#include "matmul/codes.h"

namespace atom {

// Whether a tile can take their quads straight from a strip.
template <class Codes>
constexpr bool kReadsInPlace = !std::is_same_v<Codes, Codebook>;

// Writes consecutive groups as ByteCodes, each of one vector of rows. They are of one record.
template <class Codes>
ATOM_INLINE void expand(const Codes& codes, const char* groups, int64_t count, char* to) {
  if constexpr (kReadsInPlace<Codes>) {
    for (; count > 0; count--, groups += Codes::kBits * kVectorBytes) {
      ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++, to += kVectorBytes)
        write(to, Codes::quad(groups, q));
    }
  } else {
    codes.expand(groups, count, to);
  }
}

// For a matrix of this row of kEncodings.
template <int row>
auto codes_of([[maybe_unused]] const Matrix& matrix) {
  constexpr Encoding kEncoding = kEncodings[row];
  if constexpr (kEncoding.codebook.columns) return Codebook(matrix);
  else if constexpr (kEncoding.number_format == ATOM_NUMBER_E2M1) return TableCodes<kDoubledFp4Levels, 2>{};
  else if constexpr (kEncoding.number_format == ATOM_NUMBER_NONLINEAR) return TableCodes<kLevelsOf<row>, 1>{};
  else if constexpr (kEncoding.bits == 8) return ByteCodes<ByteSums>{};
  else return NarrowCodes<kEncoding.bits>{};
}

// Calls `body` with the matrix's codes, and its row of kEncodings as a constant.
template <class Body>
void with_codes(const Matrix& matrix, Body&& body) {
  with_encoding(matrix.strips.encoding_row, [&]<int row>(std::integral_constant<int, row> constant) {
    if constexpr (kEncodings[row].is_repacked()) body(codes_of<row>(matrix), constant);
    else fail("only integers and FP4 are repacked");
  });
}

}  // namespace atom
