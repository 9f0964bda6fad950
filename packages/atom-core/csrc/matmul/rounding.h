// Activations in 8 bits, for integer dot products.
#pragma once

#include "runtime/tensor.h"
#include "vectors/bytes.h"

namespace atom {

constexpr int64_t kGroup = 32;  // columns that share a scale
constexpr int64_t kQuadsPerGroup = kGroup / 4;

// The offset of the weights that need one taken back out of their sums: bytes with VNNI, and nibbles without.
constexpr int kWeightOffset = kByteDot == ByteDot::pairs ? 8 : kByteOffset;

// kGroup columns of one token, which stand for `levels` times `scale`.
//
// An integer sum that starts from the bits of kRounder can be read as a float, with no conversion: it is then kRounder
// plus the sum. One multiply-add with `scale` and `shift` scales it and takes kRounder away again, exactly.
struct RoundedGroup {
  int8_t levels[kGroup];  // from -127 to 127
  int32_t start;          // the bits of kRounder, less kWeightOffset times the sum of the levels
  float scale;            // NaN, if the group holds anything that is not finite
  float shift;            // -kRounder * scale
  float sum;              // of the rounded values, for zero points
  int32_t half_start;     // as `start`, for the first half of the levels
  float half_sum;         // as `sum`, for that half
};

// Rounds `count` elements. The last group is padded with zeros.
// With `residuals`, what the rounding left over is rounded into those in turn, which gives about 15 bits in all.
void round_groups(DType dtype, const char* from, int64_t count, RoundedGroup* groups, RoundedGroup* residuals);

}  // namespace atom
