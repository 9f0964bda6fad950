#include "matmul/rounding.h"

#include <algorithm>

#include "vectors/lanes.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int64_t kVectorsPerGroup = kGroup / kLanes;
using GroupValues = Vec[kVectorsPerGroup];

ATOM_INLINE float scale_of(const GroupValues& values) {
  constexpr float kSmallest = 1e-30f;  // keeps the scale and its inverse normal
  // As integers, a NaN is larger than any number.
  Ints magnitudes = Ints(splat(kSmallest));
  ATOM_UNROLL for (const Vec& value : values)
    magnitudes = max(magnitudes, Ints(value) & 0x7fffffff);
  const float largest = std::bit_cast<float>(max_lane(magnitudes));
  const float scale = largest < kInfinity ? largest * (1.0f / 127) : kNaN;
  // Without its last two bits, its product with kRounder is exact.
  return std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & ~3u);
}

// Leaves the rounding errors in `values`.
ATOM_INLINE void round_group(GroupValues& values, RoundedGroup& group) {
  const float scale = scale_of(values);
  const float inverse = 1 / scale;
  Vec half_sums[2] = {};
  ATOM_UNROLL for (int v = 0; v < kVectorsPerGroup; v++) {
    const Vec shifted = fused_multiply_add(values[v], splat(inverse), splat(kRounder));
    const Vec levels = shifted - kRounder;
    store_low_bytes(group.levels + v * kLanes, Ints(shifted));
    half_sums[2 * v / kVectorsPerGroup] += levels;
    values[v] -= levels * scale;
  }
  const float level_sum = sum(half_sums[0] + half_sums[1]);
  group.half_start = std::bit_cast<int32_t>(kRounder - kWeightOffset * sum(half_sums[0]));
  group.start = std::bit_cast<int32_t>(kRounder - kWeightOffset * level_sum);
  group.scale = scale;
  group.shift = -kRounder * scale;
  group.sum = level_sum * scale;
}

template <class T>
void round_all(const T* from, int64_t count, RoundedGroup* groups, RoundedGroup* residuals) {
  for (int64_t g = 0; g * kGroup < count; g++) {
    GroupValues values;
    ATOM_UNROLL for (int v = 0; v < kVectorsPerGroup; v++) {
      const int64_t first = std::min(g * kGroup + v * kLanes, count);
      values[v] = first + kLanes <= count ? load(from + first) : load_first(from + first, count - first);
    }
    round_group(values, groups[g]);
    if (residuals) round_group(values, residuals[g]);
  }
}

}  // namespace

void round_groups(DType dtype, const char* from, int64_t count, RoundedGroup* groups, RoundedGroup* residuals) {
  with_float_type(dtype, [&]<class T>(T) { round_all(reinterpret_cast<const T*>(from), count, groups, residuals); });
}

}  // namespace atom
