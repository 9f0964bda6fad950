// Reads the scales, mins and zeros of a few strips as float32.
#pragma once

#include "matmul/strips.h"

namespace atom {

// Unsigned bytes are powers of two, as MX formats store them.
ATOM_INLINE Vec load_terms(DType dtype, const char* from) {
  if (dtype == ATOM_INT8) return to_floats(signed_bytes(from));
  if (dtype == ATOM_FLOAT16) return load(reinterpret_cast<const f16*>(from));
  if (dtype == ATOM_BFLOAT16) return load(reinterpret_cast<const bf16*>(from));
  if (dtype == ATOM_UINT8) return Vec(max((signed_bytes(from) & 0xff) << 23, Ints{} + (1 << 22)));
  return read<Vec>(from);
}

// A weight is its level, as its codes give it, times its scale, plus its offset.
template <int width>
class StripScales {
 public:
  ATOM_INLINE StripScales(const Strips& strips, float gain)
      : supers_(strips.supers),
        blocks_(strips.blocks),
        strip_bytes_(strips.strip_bytes),
        has_offsets_(strips.has_offsets()),
        gain_(gain),
        inverse_gain_(1 / gain),
        centre_(strips.centre / gain) {
    ATOM_UNROLL for (int s = 0; s < width; s++) {
      scale_factors_[s] = splat(gain);
      min_factors_[s] = splat(1.0f);
    }
  }

  bool has_offsets() const { return has_offsets_; }

  // A record's columns must be read in order, from its first.
  ATOM_INLINE void read_scales(const char* record, int64_t column, Vec* scales) {
    if (supers_ && (column & (supers_.columns() - 1)) == 0) read_supers(record + supers_.at(column));
    const char* block = record + blocks_.at(column);
    ATOM_UNROLL for (int s = 0; s < width; s++)
      scales[s] = load_terms(blocks_.dtype, block + s * strip_bytes_) * scale_factors_[s];
  }

  // Those of the column whose `scales` were read last.
  ATOM_INLINE void read_offsets(const char* record, int64_t column, const Vec* scales, Vec* offsets) const {
    const char* block = record + blocks_.at(column);
    ATOM_UNROLL for (int s = 0; s < width; s++, block += strip_bytes_) {
      Vec steps = splat(centre_);
      if (blocks_.zeros) steps -= to_floats(signed_bytes(block + blocks_.zeros)) * inverse_gain_;
      const Vec mins = blocks_.mins ? load_terms(blocks_.dtype, block + blocks_.mins) * min_factors_[s] : Vec{};
      offsets[s] = multiply_add(scales[s], steps, -mins);
    }
  }

 private:
  ATOM_INLINE void read_supers(const char* super) {
    ATOM_UNROLL for (int s = 0; s < width; s++, super += strip_bytes_) {
      scale_factors_[s] = load_terms(supers_.dtype, super) * gain_;
      if (supers_.mins) min_factors_[s] = load_terms(supers_.dtype, super + supers_.mins);
    }
  }

  RecordBlocks supers_, blocks_;
  int64_t strip_bytes_;
  bool has_offsets_;
  float gain_, inverse_gain_;  // powers of two
  float centre_;               // in levels
  Vec scale_factors_[width], min_factors_[width];
};

}  // namespace atom
