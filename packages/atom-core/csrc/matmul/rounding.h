// Activations in 8 bits, for integer dot products.
#pragma once

#include "runtime/tensor.h"
#include "vectors/bytes.h"

namespace atom {

constexpr int64_t kGroup = 32;  // columns that share a scale
constexpr int64_t kQuadsPerGroup = kGroup / 4;

// The offset of the weights that need one taken back out of their sums: bytes with VNNI, and nibbles without.
constexpr int kWeightOffset = kByteDot == ByteDot::pairs ? 8 : kByteOffset;

// What a group's scale may be. A power of two costs half a bit on average, and saves the matmul a multiplication.
enum class Steps { any, powers_of_two };

// kGroup columns of one token, which stand for `levels` times a scale.
//
// An integer sum that starts from the bits of `origin` can be read as a float, with no conversion. One multiply-add
// with `factor` and `shift` then leaves the sum times the scale, exactly. A scale that is a power of two lies in the
// exponent of `origin`, so that its `factor` is 1.
struct RoundedGroup {
  int8_t levels[kGroup];  // from -127 to 127
  int32_t start;          // `origin`, less kWeightOffset times the sum of the levels
  float factor;
  float shift;         // -kRounder times the scale, or NaN if the group holds anything that is not finite
  float sum;           // of the rounded values, for zero points
  int32_t half_start;  // as `start`, for the first half of the levels
  float half_sum;      // as `sum`, for that half
  int32_t origin;      // the bits of kRounder times the scale, over `factor`
};

// Rounds `count` elements. The last group is padded with zeros.
// With `residuals`, what the rounding left over is rounded into those in turn, which gives about 15 bits in all.
void round_groups(DType dtype, const char* from, int64_t count, Steps steps, RoundedGroup* groups,
                  RoundedGroup* residuals);

}  // namespace atom
