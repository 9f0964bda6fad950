// The vector type of this build, and its loads and stores. Kernels are written once against it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ATOM_INLINE inline __attribute__((always_inline))
#define ATOM_UNROLL _Pragma("GCC unroll 32")
#define ATOM_UNROLL_4 _Pragma("GCC unroll 4")

namespace atom {

#if defined(__AVX512F__) || defined(ATOM_EMULATE)
constexpr int64_t kLanes = 16;
constexpr int64_t kRegisters = 32;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
constexpr int64_t kRegisters = 16;
#elif defined(__aarch64__)
constexpr int64_t kLanes = 4;
constexpr int64_t kRegisters = 32;
#else
constexpr int64_t kLanes = 4;
constexpr int64_t kRegisters = 16;
#endif
#if defined(__AVX512BF16__) || defined(ATOM_EMULATE)
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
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
struct e4m3 {
  char bytes[1];
};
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
// The size that cuts n, which is positive, into the fewest parts of at most `limit`, as evenly as can be.
constexpr int64_t even_part(int64_t n, int64_t limit) { return ceil_div(n, ceil_div(n, limit)); }

// Unaligned.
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
// Both give b when either is NaN. Left to itself, GCC makes a comparison and a blend of each.
#if defined(__AVX512F__)
ATOM_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
ATOM_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
ATOM_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
ATOM_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#else
ATOM_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
ATOM_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
#endif
ATOM_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }
// For scores: a softmax or a rectifier would turn minus infinity into a plausible 0.
ATOM_INLINE Vec nan_unless_finite(Vec x) { return x * 0.0f + x; }

// a * b + c with one rounding, for where that matters. Elsewhere the compiler fuses as it likes.
ATOM_INLINE Vec fused_multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  for (int i = 0; i < kLanes; i++) c[i] = double(a[i]) * b[i] + c[i];
  return c;
#endif
}

// a * b + c, rounded in one way wherever it stands: once if the build has an instruction for that, and otherwise twice.
ATOM_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX2__) || defined(__aarch64__)
  return fused_multiply_add(a, b, c);
#else
  return a * b + c;
#endif
}

// Each lane of a and b holds two bfloat16. Adds both of their products.
ATOM_INLINE Vec add_bf16_dot(Vec sums, Bits a, Bits b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#else
  return sums + Vec(a & 0xffff0000) * Vec(b & 0xffff0000) + Vec(a << 16) * Vec(b << 16);
#endif
}

ATOM_INLINE Bits zero_extend(const void* halves) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(halves)));
#else
  return __builtin_convertvector(read<HalfBits>(halves), Bits);
#endif
}

// kLanes elements, converted to float32.
ATOM_INLINE Vec load(const float* from) { return read<Vec>(from); }
ATOM_INLINE Vec load(const f32* from) { return read<Vec>(from); }

ATOM_INLINE Vec load(const bf16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The broadcast costs no arithmetic port, which leaves one shuffle where extend-and-shift takes two.
  const __m256i to_high_halves =
      _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff, 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), to_high_halves));
#else
  return Vec(zero_extend(from) << 16);
#endif
}

ATOM_INLINE Vec load(const f16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = zero_extend(from);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits wide = magnitude < 0x0400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec(wide | (half & 0x8000) << 16);
#endif
}

// kLanes elements, rounded to nearest even.
ATOM_INLINE void store(float* to, Vec x) { write(to, x); }
ATOM_INLINE void store(f32* to, Vec x) { write(to, x); }

ATOM_INLINE void store(bf16* to, Vec x) {
  const Bits bits = Bits(x);
  const Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, HalfBits));
}

ATOM_INLINE void store(f16* to, Vec x) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(to, vcvt_f16_f32(x));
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

// kLanes bytes, with their signs.
ATOM_INLINE Ints signed_bytes(const char* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  using LaneBytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<LaneBytes>(from), Ints);
#endif
}

// Truncates.
ATOM_INLINE Ints to_ints(Vec x) { return __builtin_convertvector(x, Ints); }
ATOM_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// The low byte of each lane.
ATOM_INLINE void store_low_bytes(void* to, Ints x) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
#elif defined(__AVX2__)
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  write(to, _mm256_permutevar8x32_epi32(gathered, _mm256_set1_epi64x(int64_t{4} << 32))[0]);
#else
  using LaneBytes = int8_t __attribute__((vector_size(kLanes)));
  write(to, __builtin_convertvector(x, LaneBytes));
#endif
}

// E4M3 codes, sign-extended to 16 bits, as the float16 of a 256th of their values. Shifted into float16's fields, the
// exponent's top bit holds a copy of the sign. Only NaN's code carries into that bit, and so ends with it set.
constexpr float kE4m3Gain = 256;

template <class Halves>
ATOM_INLINE Halves e4m3_as_f16(Halves codes) {
  const Halves shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

ATOM_INLINE Vec load(const e4m3* from) {
#if defined(__AVX512F__)
  const HalfBits codes = HalfBits(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(__AVX2__)
  const HalfBits codes = HalfBits(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  using LaneBytes = int8_t __attribute__((vector_size(kLanes)));
  const HalfBits codes = __builtin_convertvector(read<LaneBytes>(from), HalfBits);
#endif
  const HalfBits halves = e4m3_as_f16(codes);
  return load(reinterpret_cast<const f16*>(&halves)) * kE4m3Gain;
}

// Two vectors, without kE4m3Gain. Their codes fill one register as float16, so they cost little more than one.
ATOM_INLINE std::array<Vec, 2> load_e4m3_pair(const void* from) {
  using PairBits = uint16_t __attribute__((vector_size(4 * kLanes)));
#if defined(__AVX512F__)
  const PairBits codes = PairBits(_mm512_cvtepi8_epi16(read<__m256i>(from)));
#elif defined(__AVX2__)
  const PairBits codes = PairBits(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  using PairBytes = int8_t __attribute__((vector_size(2 * kLanes)));
  const PairBits codes = __builtin_convertvector(read<PairBytes>(from), PairBits);
#endif
  const PairBits bits = e4m3_as_f16(codes);
  const f16* halves = reinterpret_cast<const f16*>(&bits);
  return {load(halves), load(halves + kLanes)};
}

// What is too large becomes 448, and what is not finite NaN.
ATOM_INLINE void store(e4m3* to, Vec x) {
  const Vec magnitude = Vec(Bits(x) & 0x7fffffff);
  const Bits bits = Bits(magnitude < 448.0f ? magnitude : splat(448.0f));
  const Bits normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  // Floats near 2^14 are 2^-9 apart, as the subnormals are.
  const Bits subnormal = Bits(Vec(bits) + 0x1p14f) - Bits(splat(0x1p14f));
  const Bits finite = (magnitude < 0x1p-6f ? subnormal : normal) | (Bits(x) >> 24 & 0x80);
  store_low_bytes(to, Ints(magnitude < kInfinity ? finite : Bits{} + 0x7f));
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

// The same, for a count that may be more than a vector.
template <class T>
ATOM_INLINE Vec load_up_to(const T* from, int64_t count) {
  return count >= kLanes ? load(from) : load_first(from, count);
}

template <class T>
ATOM_INLINE void store_first(T* to, Vec x, int64_t count) {
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// A prefetch never faults, so the address may lie past the end of the data.
// A function that does nothing else must be ATOM_INLINE, or GCC drops its calls.
ATOM_INLINE void prefetch_to_l1(const void* base, int64_t bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 3);
}

// For what is read once. It then pushes nothing out of L2, so the rest of a step, and the host, find their memory
// there.
ATOM_INLINE void prefetch_past_l2(const void* base, int64_t bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 0);
}

ATOM_INLINE void prefetch_to_l2(const void* base, int64_t bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 2);
}

}  // namespace atom
