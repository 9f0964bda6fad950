// The vector type of this build. Kernels are written once against it.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define ATOM_INLINE inline __attribute__((always_inline))
#define ATOM_UNROLL _Pragma("GCC unroll 32")
#define ATOM_UNROLL_4 _Pragma("GCC unroll 4")

namespace atom {

#if defined(__AVX512F__) || defined(ATOM_EMULATE_AVX512)
constexpr int64_t kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int64_t kLanes = 4, kRegisters = 32;
#else
constexpr int64_t kLanes = 4, kRegisters = 16;
#endif
#if defined(__AVX512BF16__) || defined(ATOM_EMULATE_AVX512)
constexpr bool kHasPairProducts = true;
#else
constexpr bool kHasPairProducts = false;
#endif
constexpr int64_t kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

// Byte arrays, because a tensor in a checkpoint may start at any address.
struct bf16 {
  char bytes[2];
};
struct f16 {
  char bytes[2];
};
struct f32 {
  char bytes[4];
};

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

template <class T>
ATOM_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ATOM_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

ATOM_INLINE Vec splat(float x) { return x - Vec{}; }
// Both give b when either is NaN.
ATOM_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
ATOM_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
// For scores: a softmax or a rectifier would turn minus infinity into a plausible 0.
ATOM_INLINE Vec nan_unless_finite(Vec x) { return x * 0.0f + x; }

// Each lane of a and b holds two bfloat16. Adds both of their products.
ATOM_INLINE Vec add_pair_products(Vec sums, Bits a, Bits b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#else
  return sums + Vec(a & 0xffff0000) * Vec(b & 0xffff0000) + Vec(a << 16) * Vec(b << 16);
#endif
}

ATOM_INLINE Bits extend(const void* halves) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(halves)));
#else
  return __builtin_convertvector(read<HalfBits>(halves), Bits);
#endif
}

ATOM_INLINE Vec load(const float* from) { return read<Vec>(from); }
ATOM_INLINE Vec load(const f32* from) { return read<Vec>(from); }

ATOM_INLINE Vec load(const bf16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The broadcast costs no arithmetic port, which leaves one shuffle where extend-and-shift takes two.
  const __m256i to_high_halves =
      _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff, 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), to_high_halves));
#else
  return Vec(extend(from) << 16);
#endif
}

ATOM_INLINE Vec load(const f16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Bits half = extend(from), magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits wide = magnitude < 0x0400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec(wide | (half & 0x8000) << 16);
#endif
}

ATOM_INLINE void store(float* to, Vec x) { write(to, x); }
ATOM_INLINE void store(f32* to, Vec x) { write(to, x); }

ATOM_INLINE void store(bf16* to, Vec x) {
  const Bits bits = Bits(x), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, HalfBits));
}

ATOM_INLINE void store(f16* to, Vec x) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits magnitude = Bits(x) & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds for us.
  const Bits subnormal = Bits(Vec(magnitude) + 0.5f) - 0x3f000000;
  const Bits too_large = x == x ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = magnitude < 0x38800000 ? subnormal : magnitude < 0x47800000 ? normal : too_large;
  write(to, __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000), HalfBits));
#endif
}

// The first `count` elements, then zeros. Reads nothing past them.
template <class T>
ATOM_INLINE Vec load_first(const T* from, int64_t count) {
#if defined(__AVX512F__)
  const __m512i padded =
      _mm512_maskz_loadu_epi8(count * sizeof(T) < 64 ? (1ull << count * sizeof(T)) - 1 : ~0ull, from);
#else
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
#endif
  return load(reinterpret_cast<const T*>(&padded));
}

template <class T>
ATOM_INLINE void store_first(T* to, Vec x, int64_t count) {
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Lane i of the result is lane `source(i)` of a and b laid end to end.
template <auto source>
ATOM_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source(i)...);
#else
    return __builtin_shuffle(a, b, Ints{source(i)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

inline constexpr auto kEvens = [](int i) { return 2 * i; };
inline constexpr auto kOdds = [](int i) { return 2 * i + 1; };

ATOM_INLINE Vec lane_numbers() {
  Vec numbers;
  ATOM_UNROLL for (int i = 0; i < kLanes; i++)
    numbers[i] = i;
  return numbers;
}

ATOM_INLINE Quad fold(Vec x) {
  struct Quads {
    Quad at[kLanes / 4];
  };
  const Quads quads = std::bit_cast<Quads>(x);
  Quad total = quads.at[0];
  ATOM_UNROLL for (int i = 1; i < kLanes / 4; i++)
    total += quads.at[i];
  return total;
}

ATOM_INLINE float sum(Vec x) {
  const Quad quad = fold(x);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Reads `count` floats, rounded up to whole vectors.
ATOM_INLINE bool all_finite(const float* from, int64_t count) {
  Vec zeros{};
  for (int64_t i = 0; i < count; i += kLanes) zeros += load(from + i) * 0.0f;
  return sum(zeros) == 0.0f;
}

// The sums of four vectors, for much less than four calls of sum.
ATOM_INLINE Quad sums(Vec a, Vec b, Vec c, Vec d) {
  constexpr auto evens = [](int i) { return i / 4 * 4 + i % 2 * 2 + (i & 2 ? int(kLanes) : 0); };
  constexpr auto odds = [](int i) { return i / 4 * 4 + i % 2 * 2 + 1 + (i & 2 ? int(kLanes) : 0); };
  const Vec ab = shuffle<evens>(a, b) + shuffle<odds>(a, b), cd = shuffle<evens>(c, d) + shuffle<odds>(c, d);
  return fold(shuffle<evens>(ab, cd) + shuffle<odds>(ab, cd));
}

ATOM_INLINE float largest(Vec x) {
  float best = x[0];
  ATOM_UNROLL for (int i = 1; i < kLanes; i++)
    best = x[i] > best ? x[i] : best;
  return best;
}

// One stage swaps one bit of the row number with that bit of the lane number.
template <int bit = 1>
ATOM_INLINE void transpose(Vec (&rows)[kLanes]) {
  if constexpr (bit < kLanes) {
    constexpr auto low = [](int i) { return i & bit ? int(kLanes) + i - bit : i; };
    constexpr auto high = [](int i) { return i & bit ? int(kLanes) + i : i + bit; };
    ATOM_UNROLL for (int r = 0; r < kLanes; r++) {
      if (r & bit) continue;
      const Vec a = rows[r], b = rows[r + bit];
      rows[r] = shuffle<low>(a, b);
      rows[r + bit] = shuffle<high>(a, b);
    }
    transpose<2 * bit>(rows);
  }
}

// Both sides must have room for `rows` and `columns` rounded up to whole vectors.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  for (int64_t r = 0; r < rows; r += kLanes)
    for (int64_t c = 0; c < columns; c += kLanes) {
      Vec square[kLanes];
      ATOM_UNROLL for (int i = 0; i < kLanes; i++)
        square[i] = load(from + (r + i) * from_stride + c);
      transpose(square);
      ATOM_UNROLL for (int i = 0; i < kLanes; i++)
        store(to + (c + i) * to_stride + r, square[i]);
    }
}

// Within 2 ulp. Gives 0 below -87, so that no subnormal slows what follows, and saturates above 88.
ATOM_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = clamped * 0x1.715476p0f + kRounder, twos = shifted - kRounder;
  const Vec rest = clamped - twos * kLn2High - twos * kLn2Low;
  Vec series = splat(1.0f / 5040);
  ATOM_UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * rest + term;
  return x < -87.0f ? Vec{} : series * Vec((Bits(shifted) << 23) + 0x3f800000);
}

ATOM_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

}  // namespace atom
