// The table of weight encodings that the kernels are compiled for. Decoding, repacking and the integer matmul each
// choose their code from a row's fields. kernels/encodings.py says what those mean.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "runtime/boundary.h"

namespace atom {

using Levels = std::array<int8_t, 16>;

// Which tiles of the integer matmul are compiled: for a scale to each group of 32 columns, to each half of one, or
// both. Those for halves also take whole groups, but more slowly. A matrix that no tiles take is multiplied in float32.
enum class ScaledBy { groups, half_groups, either };

// How an encoding's codes come from a matrix's codebook. kernels/matrix.py describes that.
struct CodebookRuns {
  int columns = 0;  // of each entry, or 0 without a codebook
  bool has_signs = false;
};

// An offset is applied at run time, so encodings that differ only in theirs share a row.
struct Encoding {
  AtomNumber number_format;
  int bits = 0;
  Levels levels = {};
  ScaledBy scaled_by = ScaledBy::groups;
  CodebookRuns codebook = {};

  // What a code takes up in a row of a matrix. In strips it takes only its own bits.
  constexpr int stored_bits() const { return bits <= 4 ? 4 : 8; }
  constexpr bool is_plain() const { return number_format == ATOM_NUMBER_PLAIN; }
  constexpr bool is_unsigned() const { return number_format == ATOM_NUMBER_UNSIGNED; }
  // Whether each value is, but for a factor, an integer that fits a byte.
  constexpr bool is_repacked() const { return !is_plain() && number_format != ATOM_NUMBER_E4M3; }
};

inline constexpr Encoding kEncodings[] = {
    {.number_format = ATOM_NUMBER_PLAIN},
    {.number_format = ATOM_NUMBER_E4M3, .bits = 8},
    {.number_format = ATOM_NUMBER_SIGNED, .bits = 8},
    {.number_format = ATOM_NUMBER_UNSIGNED, .bits = 8},
    {.number_format = ATOM_NUMBER_UNSIGNED, .bits = 6, .scaled_by = ScaledBy::half_groups},
    {.number_format = ATOM_NUMBER_UNSIGNED, .bits = 5},
    {.number_format = ATOM_NUMBER_UNSIGNED, .bits = 4},
    {.number_format = ATOM_NUMBER_UNSIGNED, .bits = 3, .scaled_by = ScaledBy::half_groups},
    {.number_format = ATOM_NUMBER_UNSIGNED, .bits = 2, .scaled_by = ScaledBy::half_groups},
    {.number_format = ATOM_NUMBER_E2M1, .bits = 4, .scaled_by = ScaledBy::either},
    {.number_format = ATOM_NUMBER_NONLINEAR,
     .bits = 4,
     .levels = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}},
    {.number_format = ATOM_NUMBER_NONLINEAR,
     .bits = 4,
     .levels = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}},
    {.number_format = ATOM_NUMBER_NONLINEAR,
     .bits = 4,
     .levels = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
     .codebook = {.columns = 4, .has_signs = true}},
    {.number_format = ATOM_NUMBER_NONLINEAR,
     .bits = 4,
     .levels = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0},
     .scaled_by = ScaledBy::either,
     .codebook = {.columns = 8, .has_signs = true}},
    {.number_format = ATOM_NUMBER_NONLINEAR,
     .bits = 4,
     .levels = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0},
     .scaled_by = ScaledBy::either,
     .codebook = {.columns = 8, .has_signs = false}},
};

constexpr bool is_implemented(const Encoding& encoding) {
  switch (encoding.number_format) {
    case ATOM_NUMBER_PLAIN:
      return encoding.bits == 0;
    case ATOM_NUMBER_SIGNED:
    case ATOM_NUMBER_E4M3:
      return encoding.bits == 8;
    case ATOM_NUMBER_UNSIGNED:
      // Without VNNI, sums of 7-bit codes would overflow 16 bits.
      return (encoding.bits >= 1 && encoding.bits <= 6) || encoding.bits == 8;
    case ATOM_NUMBER_E2M1:
    case ATOM_NUMBER_NONLINEAR:
      return encoding.bits == 4;
  }
  return false;
}
static_assert(std::ranges::all_of(kEncodings, is_implemented), "dequantize.cpp and codes.h cannot read a row's codes");

// A row's levels as an object of their own, which a template can take.
template <int row>
inline constexpr Levels kLevelsOf = kEncodings[row].levels;

// The row of kEncodings that fits a description from Python.
inline int find_encoding(const AtomEncoding& described) {
  for (int row = 0; row < std::ssize(kEncodings); row++) {
    const Encoding& encoding = kEncodings[row];
    if (encoding.number_format == described.number_format && encoding.bits == described.bits &&
        std::ranges::equal(encoding.levels, described.levels))
      return row;
  }
  const std::string_view name(described.name, std::ranges::find(described.name, '\0'));
  fail("the CPU kernels are not compiled for the weight encoding ", name);
}

// Calls `body` with `row` as a constant.
template <int first = 0, class Body>
void with_encoding(int row, Body&& body) {
  if (row == first) body(std::integral_constant<int, first>{});
  else if constexpr (first + 1 < std::ssize(kEncodings)) with_encoding<first + 1>(row, body);
}

}  // namespace atom
