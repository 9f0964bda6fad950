// The register tile of the integer products: one group of a few tokens, times that group of a few strips.
#pragma once

#include <array>

#include "products/strips.h"
#include "vectors/math.h"

namespace atom {

constexpr int32_t kRounderBits = std::bit_cast<int32_t>(kRounder);

// A decoder gives quad `q` of a strip's group as bytes, which times kGain are the weights before their scale.
// It also says how those bytes are summed.
struct ByteSums {
  static ATOM_INLINE Ints start(const RoundedGroup& x) { return Ints{} + (kByteOffset ? x.start : kRounderBits); }
  static ATOM_INLINE Ints add(Ints sums, Bits weights, Bits inputs) { return add_byte_dot(sums, weights, inputs); }
  static ATOM_INLINE Ints finish(Ints sums, const RoundedGroup&) { return sums; }
};

struct Int8Codes : ByteSums {
  static constexpr int64_t kGroupBytes = kQuadsPerGroup * kVectorBytes;
  static constexpr float kGain = 1;
  static ATOM_INLINE Bits quad(const char* group, int q) { return read<Bits>(group + q * kVectorBytes); }
};

struct NibbleCodes : ByteSums {
  static constexpr int64_t kGroupBytes = kQuadsPerGroup * kVectorBytes / 2;
  static ATOM_INLINE Bits words(const char* group, int q) { return read<Bits>(group + q / 2 * kVectorBytes); }
  static ATOM_INLINE Bits nibbles(const char* group, int q) { return words(group, q) >> q % 2 * 4 & 0x0f0f0f0f; }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
struct Int4Codes : NibbleCodes {
  static constexpr float kGain = 1;
  static ATOM_INLINE Bits quad(const char* group, int q) { return nibbles(group, q); }
  static ATOM_INLINE Ints start(const RoundedGroup&) { return Ints{}; }
  static ATOM_INLINE Ints add(Ints sums, Bits weights, Bits inputs) { return add_nibble_pairs(sums, weights, inputs); }
  static ATOM_INLINE Ints finish(Ints sums, const RoundedGroup& x) { return sum_halves(sums) + x.start; }
};
#else
// In the top of a byte, a nibble has the offset and the sign of any other byte.
struct Int4Codes : NibbleCodes {
  static constexpr float kGain = 1.0f / 16;
  static ATOM_INLINE Bits quad(const char* group, int q) { return words(group, q) << (q % 2 ? 0 : 4) & 0xf0f0f0f0; }
};
#endif

// Twice an E2M1 number is an integer.
struct Fp4Codes : NibbleCodes {
  static constexpr float kGain = 0.5f;
  static constexpr auto kTable = [] {
    constexpr int kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12};
    std::array<uint8_t, kVectorBytes> table;
    for (int i = 0; i < kVectorBytes; i++) table[i] = kByteOffset + (i & 8 ? -kDoubled[i & 7] : kDoubled[i & 7]);
    return table;
  }();
  static ATOM_INLINE Bits quad(const char* group, int q) { return look_up(read<Bytes>(&kTable), nibbles(group, q)); }
};

// Nibbles that were decoded ahead, because many tokens will meet them.
template <class Codes>
struct Decoded : Codes {
  static constexpr int64_t kGroupBytes = Int8Codes::kGroupBytes;
  static ATOM_INLINE Bits quad(const char* group, int q) { return Int8Codes::quad(group, q); }
};

// A group's integer sums, times the input's scale. RoundedGroup says how.
ATOM_INLINE Vec scaled(Ints sums, const RoundedGroup& x) {
  return fused_multiply_add(Vec(sums), splat(x.scale), splat(x.shift));
}

template <class Codes, int inputs, int strips>
class ByteTile {
 public:
  ATOM_INLINE ByteTile() {
    each([&](int i, int s) { totals[i][s] = Vec{}; });
  }

  // `x(i)` is an input's group, `codes(s)` a strip's, and `scales` has a vector for each strip.
  template <class Input, class Strip>
  ATOM_INLINE void add(Input&& x, Strip&& codes, const float* scales) {
    Ints sums[inputs][strips];
    each([&](int i, int s) { sums[i][s] = Codes::start(x(i)); });
#if defined(__ARM_FEATURE_MATMUL_INT8)
    add_pairs_of_inputs(sums, x, codes);
#endif
    ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++) {
      Bits weights[strips];
      ATOM_UNROLL for (int s = 0; s < strips; s++)
        weights[s] = Codes::quad(codes(s), q);
      ATOM_UNROLL for (int i = kPairedInputs; i < inputs; i++) {
        const Bits quad = Bits{} + read<uint32_t>(x(i).levels + 4 * q);
        ATOM_UNROLL for (int s = 0; s < strips; s++)
          sums[i][s] = Codes::add(sums[i][s], weights[s], quad);
      }
    }
    each([&](int i, int s) {
      totals[i][s] += scaled(Codes::finish(sums[i][s], x(i)), x(i)) * load(scales + s * kLanes);
    });
  }

  template <class Body>
  static ATOM_INLINE void each(Body&& body) {
    ATOM_UNROLL for (int i = 0; i < inputs; i++) {
      ATOM_UNROLL for (int s = 0; s < strips; s++)
        body(i, s);
    }
  }

  Vec totals[inputs][strips];

 private:
#if defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr int kPairedInputs = inputs / 2 * 2;

  // SMMLA multiplies eight columns of two inputs by eight columns of two rows, at twice the rate of SDOT.
  template <class Input, class Strip>
  static ATOM_INLINE void add_pairs_of_inputs(Ints (&sums)[inputs][strips], Input&& x, Strip&& codes) {
    ATOM_UNROLL for (int s = 0; s < strips; s++) {
      ATOM_UNROLL for (int i = 0; i < kPairedInputs; i += 2) {
        int32x4_t first_rows{};
        int32x4_t last_rows{};
        ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q += 2) {
          const uint32x4_t left = uint32x4_t(Codes::quad(codes(s), q));
          const uint32x4_t right = uint32x4_t(Codes::quad(codes(s), q + 1));
          const int8x16_t both = vcombine_s8(vld1_s8(x(i).levels + 4 * q), vld1_s8(x(i + 1).levels + 4 * q));
          first_rows = vmmlaq_s32(first_rows, both, int8x16_t(vzip1q_u32(left, right)));
          last_rows = vmmlaq_s32(last_rows, both, int8x16_t(vzip2q_u32(left, right)));
        }
        sums[i][s] += Ints(vzip1q_s64(int64x2_t(first_rows), int64x2_t(last_rows)));
        sums[i + 1][s] += Ints(vzip2q_s64(int64x2_t(first_rows), int64x2_t(last_rows)));
      }
    }
  }
#else
  static constexpr int kPairedInputs = 0;
#endif
};

}  // namespace atom
