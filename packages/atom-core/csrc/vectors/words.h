// What a 32-bit word of an operand holds, and so how the tiles multiply two of them.
#pragma once

#include "vectors/vec.h"

namespace atom {

struct Floats {
  static constexpr int64_t kColumns = 1;
  static ATOM_INLINE Vec add_product(Vec sums, Vec a, Vec b) { return multiply_add(a, b, sums); }
};

// Two consecutive bfloat16.
struct Pairs {
  static constexpr int64_t kColumns = 2;
  static ATOM_INLINE Vec add_product(Vec sums, Vec a, Vec b) { return add_bf16_dot(sums, Bits(a), Bits(b)); }
};

// Its bits, whatever they are, in every lane.
ATOM_INLINE Vec broadcast_word(const float* from) {
#if defined(__AVX512F__)
  return _mm512_set1_ps(read<float>(from));  // an integer would go through a general register
#else
  return Vec(Bits{} + read<uint32_t>(from));
#endif
}

ATOM_INLINE Vec first_of_pairs(Bits pairs) { return Vec(pairs << 16); }
ATOM_INLINE Vec second_of_pairs(Bits pairs) { return Vec(pairs & 0xffff0000); }

// Rounds two vectors, laid end to end, to one of Pairs.
ATOM_INLINE Vec to_pairs(Vec low, Vec high) {
#if defined(__AVX512BF16__)
  return Vec(_mm512_cvtne2ps_pbh(high, low));
#else
  bf16 both[2 * kLanes];
  store(both, low);
  store(both + kLanes, high);
  return read<Vec>(both);
#endif
}

// Intel's cores run the bfloat16 dot product no faster than the two multiply-adds that it stands for. The others
// all have VBMI too.
ATOM_INLINE bool bf16_dot_pays() {
#if defined(__AVX512BF16__)
  return !__builtin_cpu_is("intel") && __builtin_cpu_supports("avx512vbmi");
#else
  return kHasBf16Dot;
#endif
}

}  // namespace atom
