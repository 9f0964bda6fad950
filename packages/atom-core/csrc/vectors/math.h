// Elementwise functions of a vector.
#pragma once

#include <cmath>

#include "vectors/vec.h"

namespace atom {

// Adding this to a float of up to 22 bits rounds it to an integer, which then fills the low bits of the mantissa.
constexpr float kRounder = 0x1.8p23f;

// Within 2 ulp. Gives 0 below -87, so that no subnormal slows what follows, and saturates above 88.
ATOM_INLINE Vec exp(Vec x) {
  constexpr float kLog2E = 0x1.715476p0f;
  constexpr float kLn2High = 0x1.62e4p-1f;
  constexpr float kLn2Low = 0x1.7f7d1cp-20f;
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = clamped * kLog2E + kRounder;
  const Vec exponent = shifted - kRounder;
  const Vec remainder = clamped - exponent * kLn2High - exponent * kLn2Low;
  Vec series = splat(1.0f / 5040);
  ATOM_UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * remainder + term;
  const Vec power_of_two = Vec((Bits(shifted) << 23) + 0x3f800000);
  return x < -87.0f ? Vec{} : series * power_of_two;
}

// Within 6e-5, for what ends in bfloat16. `x` must not be positive.
ATOM_INLINE Vec rough_exp(Vec x) {
  constexpr float kLog2E = 0x1.715476p0f;
  constexpr float kLn2 = 0x1.62e43p-1f;
  const Vec shifted = x * kLog2E + kRounder;
  const Vec remainder = x - (shifted - kRounder) * kLn2;
  Vec series = splat(1.0f / 24);
  ATOM_UNROLL for (float term : {1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * remainder + term;
  const Vec power_of_two = Vec((Bits(shifted) << 23) + 0x3f800000);
  return x < -87.0f ? Vec{} : series * power_of_two;
}

ATOM_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

// Within 2e-7, which is not a relative bound near 0.
ATOM_INLINE Vec tanh(Vec x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace atom
