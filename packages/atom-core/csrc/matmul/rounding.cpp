#include "matmul/rounding.h"

#include <algorithm>
#include <functional>

#include "vectors/lanes.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int64_t kVectorsPerGroup = kGroup / kLanes;

// Up to kLanes groups, whose scales and sums then each take one lane of a vector.
struct Groups {
  Vec values[kLanes][kVectorsPerGroup];
  int64_t count;
};

ATOM_INLINE Vec scales_of(const Groups& groups) {
  constexpr float kSmallest = 1e-30f;  // keeps the scale and its inverse normal
  // As integers, a NaN is larger than any number.
  Ints magnitudes[kLanes];
  ATOM_UNROLL for (int g = 0; g < kLanes; g++) {
    magnitudes[g] = Ints(splat(kSmallest));
    if (g >= groups.count) continue;
    ATOM_UNROLL for (const Vec& value : groups.values[g])
      magnitudes[g] = max(magnitudes[g], Ints(value) & 0x7fffffff);
  }
  const Vec largest = Vec(fold_each(magnitudes, [](Ints a, Ints b) { return max(a, b); }));
  const Vec scales = largest < kInfinity ? largest * (1.0f / 127) : splat(kNaN);
  // Without its last two bits, a scale's product with kRounder is exact.
  return Vec(Bits(scales) & ~3u);
}

// Leaves the rounding errors in the values.
void round_each(Groups& groups, RoundedGroup* to) {
  const Vec scales = scales_of(groups);
  const Vec inverses = 1.0f / scales;
  Vec halves[2][kLanes] = {};
  for (int64_t g = 0; g < groups.count; g++) {
    ATOM_UNROLL for (int v = 0; v < kVectorsPerGroup; v++) {
      Vec& value = groups.values[g][v];
      const Vec shifted = fused_multiply_add(value, splat(inverses[g]), splat(kRounder));
      const Vec levels = shifted - kRounder;
      store_low_bytes(to[g].levels + v * kLanes, Ints(shifted));
      halves[2 * v / kVectorsPerGroup][g] += levels;
      value -= levels * scales[g];
    }
  }
  const Vec half_sums = fold_each(halves[0], std::plus<>());
  const Vec level_sums = half_sums + fold_each(halves[1], std::plus<>());
  const Ints half_starts = Ints(kRounder - float(kWeightOffset) * half_sums);
  const Ints starts = Ints(kRounder - float(kWeightOffset) * level_sums);
  const Vec shifts = -kRounder * scales;
  const Vec sums = level_sums * scales;
  for (int64_t g = 0; g < groups.count; g++) {
    to[g].start = starts[g];
    to[g].scale = scales[g];
    to[g].shift = shifts[g];
    to[g].sum = sums[g];
    to[g].half_start = half_starts[g];
    to[g].half_sum = half_sums[g] * scales[g];
  }
}

template <class T>
void round_all(const T* from, int64_t count, RoundedGroup* rounded, RoundedGroup* residuals) {
  const int64_t num_groups = ceil_div(count, kGroup);
  for (int64_t first = 0; first < num_groups; first += kLanes) {
    Groups groups;
    groups.count = std::min(kLanes, num_groups - first);
    for (int64_t v = 0; v < groups.count * kVectorsPerGroup; v++) {
      const int64_t column = std::min(first * kGroup + v * kLanes, count);
      groups.values[v / kVectorsPerGroup][v % kVectorsPerGroup] = load_up_to(from + column, count - column);
    }
    round_each(groups, rounded + first);
    if (residuals) round_each(groups, residuals + first);
  }
}

}  // namespace

void round_groups(DType dtype, const char* from, int64_t count, RoundedGroup* groups, RoundedGroup* residuals) {
  with_float_type(dtype, [&]<class T>(T) { round_all(reinterpret_cast<const T*>(from), count, groups, residuals); });
}

}  // namespace atom
