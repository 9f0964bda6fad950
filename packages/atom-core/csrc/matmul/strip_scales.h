// Reads the scales, mins and zeros of a strip as float32.
#pragma once

#include <array>

#include "matmul/strips.h"

namespace atom {

// A value for each row of a strip.
using StripValues = std::array<Vec, kStripVectors>;

// Unsigned bytes are powers of two, as MX formats store them.
ATOM_INLINE StripValues load_terms(DType dtype, const char* from) {
  static_assert(kStripVectors == 2);
  const auto floats = [&]<class T>(T) __attribute__((always_inline)) {
    return StripValues{load(reinterpret_cast<const T*>(from)), load(reinterpret_cast<const T*>(from) + kLanes)};
  };
  const auto powers_of_two = [](Ints bytes) { return Vec(max((bytes & 0xff) << 23, Ints{} + (1 << 22))); };
  if (dtype == ATOM_INT8) return {to_floats(signed_bytes(from)), to_floats(signed_bytes(from + kLanes))};
  if (dtype == ATOM_FLOAT16) return floats(f16{});
  if (dtype == ATOM_BFLOAT16) return floats(bf16{});
  if (dtype == ATOM_UINT8) return {powers_of_two(signed_bytes(from)), powers_of_two(signed_bytes(from + kLanes))};
  return floats(f32{});
}

ATOM_INLINE StripValues operator*(const StripValues& a, const StripValues& b) { return {a[0] * b[0], a[1] * b[1]}; }
ATOM_INLINE StripValues in_all_rows(float value) { return {splat(value), splat(value)}; }

// A weight is its level, as its codes give it, times its scale, plus its offset.
template <class Codes>
class StripScales {
 public:
  ATOM_INLINE explicit StripScales(const Strips& strips)
      : supers_(strips.supers),
        blocks_(strips.blocks),
        has_offsets_(strips.has_offsets()),
        centre_(strips.centre / Codes::kGain),
        scale_factors_(in_all_rows(Codes::kGain)),
        min_factors_(in_all_rows(1)) {}

  bool has_offsets() const { return has_offsets_; }

  // A record's columns must be read in order, from its first.
  ATOM_INLINE StripValues scales(const char* record, int64_t column) {
    if (supers_ && (column & (supers_.columns() - 1)) == 0) read_supers(record + supers_.at(column));
    return load_terms(blocks_.dtype, record + blocks_.at(column)) * scale_factors_;
  }

  // Those of the column whose `scales` were read last.
  ATOM_INLINE StripValues offsets(const char* record, int64_t column, const StripValues& scales) const {
    const char* block = record + blocks_.at(column);
    StripValues steps = in_all_rows(centre_);
    if (blocks_.zeros) {
      const StripValues zeros = load_terms(ATOM_INT8, block + blocks_.zeros) * in_all_rows(1 / Codes::kGain);
      steps = {steps[0] - zeros[0], steps[1] - zeros[1]};
    }
    if (!blocks_.mins) return scales * steps;
    const StripValues mins = load_terms(blocks_.dtype, block + blocks_.mins) * min_factors_;
    return {multiply_add(scales[0], steps[0], -mins[0]), multiply_add(scales[1], steps[1], -mins[1])};
  }

 private:
  ATOM_INLINE void read_supers(const char* super) {
    scale_factors_ = load_terms(supers_.dtype, super) * in_all_rows(Codes::kGain);
    if (supers_.mins) min_factors_ = load_terms(supers_.dtype, super + supers_.mins);
  }

  RecordBlocks supers_, blocks_;
  bool has_offsets_;
  float centre_;  // in levels
  StripValues scale_factors_, min_factors_;
};

}  // namespace atom
