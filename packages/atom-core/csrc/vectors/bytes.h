// Dot products of bytes. Each 32-bit lane holds a quad: four consecutive columns of one row.
#pragma once

#include "vectors/vec.h"

namespace atom {

using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

enum class ByteDot {
  none,
  pairs,  // x86 without VNNI: unsigned times signed, in sums of two that saturate at 16 bits
  vnni,   // unsigned times signed, in sums of four
  sdot,   // Arm's dotprod: signed times signed, in sums of four
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(ATOM_EMULATE)
constexpr ByteDot kByteDot = ByteDot::vnni;
#elif defined(__AVX2__)
constexpr ByteDot kByteDot = ByteDot::pairs;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr ByteDot kByteDot = ByteDot::sdot;
#else
constexpr ByteDot kByteDot = ByteDot::none;
#endif

// How far above its value a byte of weights lies.
constexpr int kByteOffset = kByteDot == ByteDot::vnni ? 128 : 0;

// Adds to each lane the dot product of its quads. With VNNI the weights are unsigned, and otherwise signed.
// No input may be -128.
ATOM_INLINE Ints add_byte_dot(Ints sums, Bits weights, Bits inputs) {
  // In assembly, because GCC copies the sums to and fro around the intrinsic.
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#elif defined(__AVX512BW__)
  // Moving the weights' signs to the inputs keeps a sum of two products within 16 bits.
  const Bytes signed_inputs = Bytes(weights) < 0 ? -Bytes(inputs) : Bytes(inputs);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(weights)), __m512i(signed_inputs));
  sums += Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  asm("" : "+v"(sums));  // or GCC would put off the additions, and run out of registers
#elif defined(__AVX2__)
  const __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), signed_inputs);
  sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));
#elif defined(__ARM_FEATURE_DOTPROD)
  sums = Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
#else
  for (int shift = 0; shift < 32; shift += 8)
    sums += Ints(weights >> shift & 0xff) * (Ints(inputs << (24 - shift)) >> 24);
#endif
  return sums;
}

#if defined(__AVX2__)
// For unsigned weights. Each half of a lane can sum eight pairs of products if those are below 16, or two if below 64.
ATOM_INLINE Ints add_pairs(Ints halves, Bits weights, Bits inputs) {
#if defined(__AVX512BW__)
  Shorts sums = Shorts(halves) + Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
#else
  Shorts sums = Shorts(halves) + Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
#endif
  asm("" : "+v"(sums));
  return Ints(sums);
}

ATOM_INLINE Ints sum_halves(Ints halves) {
#if defined(__AVX512BW__)
  return Ints(_mm512_madd_epi16(__m512i(halves), _mm512_set1_epi16(1)));
#else
  return Ints(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
#endif
}

ATOM_INLINE Ints add_halves(Ints sums, Ints halves) {
  sums += sum_halves(halves);
  asm("" : "+v"(sums));
  return sums;
}
#endif

// Each byte of `indices` is below 16, and picks from the 16 bytes of `table` among which it lies.
ATOM_INLINE Bits look_up(Bytes table, Bits indices) {
#if defined(__AVX512BW__)
  return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__aarch64__)
  return Bits(vqtbl1q_s8(int8x16_t(table), uint8x16_t(indices)));
#else
  Bytes found;
  for (int i = 0; i < 4 * kLanes; i++) found[i] = table[i / 16 * 16 + Bytes(indices)[i]];
  return Bits(found);
#endif
}

}  // namespace atom
