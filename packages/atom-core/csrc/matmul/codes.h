// How the codes of each encoding lie in a strip, and how their products with rounded activations are summed.
#pragma once

#include <array>

#include "matmul/matrix.h"
#include "vectors/math.h"

namespace atom {

constexpr int32_t kRounderBits = std::bit_cast<int32_t>(kRounder);

// A way to sum takes bytes of weights that lie kOffset above their values, kQuads at a time. `start` is as in
// RoundedGroup.
struct ByteSums {
  static constexpr int kOffset = kByteOffset;
  static constexpr int kQuads = 1;
  static ATOM_INLINE Ints begin(Ints start) { return kByteOffset ? start : Ints{} + kRounderBits; }
  static ATOM_INLINE Ints add(Ints sums, const Bits* weights, const Bits* inputs) {
    return add_byte_dot(sums, *weights, *inputs);
  }
  static ATOM_INLINE Ints finish(Ints sums, Ints) { return sums; }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// Without VNNI, codes of fewer than 8 bits stay in the bottom of their bytes, where their products cannot saturate.
constexpr bool kCodesFillTops = false;

// RoundedGroup's `start`, for weights that lie half the range of `bits` above their values.
template <int bits>
ATOM_INLINE Ints start_for(Ints start) {
  static_assert(kWeightOffset == 1 << (4 - 1));
  // Unsigned, since the bits of a NaN would overflow.
  const Bits correction = Bits(start) - kRounderBits;
  if constexpr (bits >= 4) return Ints((correction << (bits - 4)) + kRounderBits);
  else return Ints(Bits(Ints(correction) >> (4 - bits)) + kRounderBits);
}

template <int bits>
struct NarrowSums {
  static constexpr int kOffset = 1 << (bits - 1);
  static constexpr int kQuads = 2;  // whose products still fit 16 bits
  static ATOM_INLINE Ints begin(Ints start) { return start_for<bits>(start); }
  static ATOM_INLINE Ints add(Ints sums, const Bits* weights, const Bits* inputs) {
    return add_halves(sums, add_pairs(add_pairs(Ints{}, weights[0], inputs[0]), weights[1], inputs[1]));
  }
  static ATOM_INLINE Ints finish(Ints sums, Ints) { return sums; }
};

// The products of a whole group fit 16 bits.
template <int bits>
  requires(bits <= 4)
struct NarrowSums<bits> {
  static constexpr int kOffset = 1 << (bits - 1);
  static constexpr int kQuads = 1;
  static ATOM_INLINE Ints begin(Ints) { return Ints{}; }
  static ATOM_INLINE Ints add(Ints sums, const Bits* weights, const Bits* inputs) {
    return add_pairs(sums, *weights, *inputs);
  }
  static ATOM_INLINE Ints finish(Ints sums, Ints start) { return sum_halves(sums) + start_for<bits>(start); }
};
#else
// In the top of a byte, a code has the offset and the sign of any other byte.
constexpr bool kCodesFillTops = true;

template <int bits>
using NarrowSums = ByteSums;
#endif

// Codes give quad `q` of a strip's group as bytes, whose values times kGain are the weights before their scale.
// These have a vector for each quad. Others are decoded into them when many tokens will meet them.
template <class Summing>
struct ByteCodes {
  using Sums = Summing;
  static constexpr int kBits = 8;
  static constexpr float kGain = 1;
  static ATOM_INLINE Bits quad(const char* group, int q) { return read<Bits>(group + q * kVectorBytes); }
};

// Integers of up to 6 bits. The first quads have a vector each, and the others are cut up to fill the spare bits.
template <int bits>
class NarrowCodes {
 public:
  using Sums = NarrowSums<bits>;
  static constexpr int kBits = bits;
  static constexpr float kGain = kCodesFillTops ? 1.0f / (1 << (8 - bits)) : 1;

  static ATOM_INLINE Bits quad(const char* group, int q) {
    Bits codes{};
    each_piece(q, [&](int vector, int shift, uint32_t mask) {
      codes |= shifted(read<Bits>(group + vector * kVectorBytes), shift) & mask;
    });
    return codes;
  }

  // From a vector for each quad, with unsigned codes in the bottom of their bytes.
  static void pack(const Bits* quads, char* group) {
    constexpr uint32_t kSigns = kByteDot == ByteDot::sdot ? 0x80808080 : 0;
    Bits vectors[bits] = {};
    ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++) {
      const Bits codes = ((quads[q] & field(0, bits)) << kCodeBit) ^ kSigns;
      each_piece(q, [&](int vector, int shift, uint32_t mask) { vectors[vector] |= shifted(codes & mask, -shift); });
    }
    std::memcpy(group, vectors, sizeof(vectors));
  }

 private:
  static constexpr int kSpare = 8 - bits;
  // Where in a byte a code starts, and where the spare bits do.
  static constexpr int kCodeBit = kCodesFillTops ? kSpare : 0;
  static constexpr int kSpareBit = kCodesFillTops ? 0 : bits;

  static constexpr uint32_t field(int first, int count) { return (((1u << count) - 1) << first) * 0x01010101; }
  static ATOM_INLINE Bits shifted(Bits words, int left) { return left < 0 ? words >> -left : words << left; }

  // Calls `body` with a vector, how far left to shift it, and the bits of the quad that it then gives.
  template <class Body>
  static ATOM_INLINE void each_piece(int q, Body&& body) {
    if (q < bits) return body(q, 0, field(kCodeBit, bits));
    const int start = (q - bits) * bits;  // among the spare bits of all the vectors
    ATOM_UNROLL for (int vector = 0; vector < bits; vector++) {
      const int first = std::max(start, vector * kSpare);
      const int count = std::min(start + bits, (vector + 1) * kSpare) - first;
      const int in_code = kCodeBit + first - start;
      const int in_vector = kSpareBit + first - vector * kSpare;
      if (count > 0) body(vector, in_code - in_vector, field(in_code, count));
    }
  }
};

// What look_up needs to turn nibbles into bytes of weights.
constexpr std::array<uint8_t, kVectorBytes> level_table(const Levels& levels) {
  std::array<uint8_t, kVectorBytes> table;
  for (int i = 0; i < kVectorBytes; i++) table[i] = kByteOffset + levels[i % levels.size()];
  return table;
}

// Nibbles that stand for `levels` over `divisor`. A vector holds two quads, the first in its low nibbles.
template <const Levels& levels, int divisor>
struct TableCodes {
  using Sums = ByteSums;
  static constexpr int kBits = 4;
  static constexpr float kGain = 1.0f / divisor;
  static constexpr auto kTable = level_table(levels);

  static ATOM_INLINE Bits quad(const char* group, int q) {
    return look_up(read<Bytes>(&kTable), read<Bits>(group + q / 2 * kVectorBytes) >> q % 2 * 4 & 0x0f0f0f0f);
  }

  static void pack(const Bits* quads, char* group) {
    for (int q = 0; q < kQuadsPerGroup; q += 2) write(group + q / 2 * kVectorBytes, quads[q] | quads[q + 1] << 4);
  }
};

inline constexpr Levels kDoubledFp4Levels{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

}  // namespace atom
