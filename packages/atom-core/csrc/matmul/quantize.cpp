// Rounds weights to integers with one scale for each 32. kernels/reference/quantize.py defines it.
#include "matmul/rounding.h"
#include "runtime/op.h"
#include "vectors/lanes.h"
#include "vectors/math.h"

namespace atom {
namespace {

ATOM_INLINE Vec inverse_or_zero(Vec x) { return x == 0.0f ? Vec{} : 1.0f / x; }

template <int bits>
struct Rounding {
  static constexpr float kOffset = 1 << (bits - 1);

  static ATOM_INLINE Vec levels(Vec weights, Vec inverse_scale) {
    return min(max(weights * inverse_scale, splat(-kOffset)), splat(kOffset - 1)) + kRounder - kRounder;
  }

  struct Trial {
    Vec inverse_scale;
    Vec correlation{};
    Vec level_squares{};

    ATOM_INLINE void add(Vec weight, Vec importance) {
      const Vec level = levels(weight, inverse_scale);
      const Vec weighted = importance * level;
      correlation += weight * weighted;
      level_squares += level * weighted;
    }
  };
  static constexpr int kTrialsTogether = 3;  // so that their sums do not wait for each other

  // `groups` is [kGroup][kLanes]: each lane is a group, so that nothing is summed across lanes. Tries scales that put
  // the largest weight near the lowest level, refits each by least squares, and keeps the one that explains the most.
  static Vec best_scales(const float* groups) {
    Vec largest{};
    Vec mean_square{};
    for (int64_t i = 0; i < kGroup; i++) {
      const Vec weight = load(groups + i * kLanes);
      largest = weight * weight > largest * largest ? weight : largest;
      mean_square += weight * weight * (1.0f / kGroup);
    }
    Vec best{};
    Vec best_gain{};
    for (int first_step = -4; first_step <= 4; first_step += kTrialsTogether) {
      Trial trials[kTrialsTogether];
      ATOM_UNROLL for (int t = 0; t < kTrialsTogether; t++)
        trials[t].inverse_scale = inverse_or_zero(largest) * -(kOffset + (first_step + t) / 4.0f);
      for (int64_t i = 0; i < kGroup; i++) {
        const Vec weight = load(groups + i * kLanes);
        const Vec importance = bits == 4 ? weight * weight + 8 * mean_square : splat(1.0f);
        ATOM_UNROLL for (Trial& trial : trials)
          trial.add(weight, importance);
      }
      ATOM_UNROLL for (const Trial& trial : trials) {
        const Vec scale = trial.correlation * inverse_or_zero(trial.level_squares);
        const Vec gain = scale * trial.correlation;
        best = gain > best_gain ? scale : best;
        best_gain = max(gain, best_gain);
      }
    }
    // No guess wins in a group that holds a NaN or an infinity, and a scale of 0 would pass it off as zeros.
    return mean_square < kInfinity ? best : splat(kNaN);
  }

  // Writes the codes of two vectors of weights.
  static ATOM_INLINE void write_codes(const float* weights, Vec inverse_scale, char* to) {
    const Vec low = levels(load(weights), inverse_scale) + kOffset;
    const Vec high = levels(load(weights + kLanes), inverse_scale) + kOffset;
    if constexpr (bits == 4) {
      store_low_bytes(to, to_ints(shuffle<kEvens>(low, high) + 16 * shuffle<kOdds>(low, high)));
    } else {
      store_low_bytes(to, to_ints(low));
      store_low_bytes(to + kLanes, to_ints(high));
    }
  }
};

class Quantize final : public Op {
 public:
  Quantize(const Tensor& values, const Tensor& scales, const Tensor& weight, int64_t bits)
      : values_(values), scales_(scales), weight_(weight), bits_(bits) {
    require(bits == 4 || bits == 8, "weights are quantized to 4 or 8 bits");
    weight.expect_floats("weight", {kAny, kAny});
    scales.expect_floats("scales", {weight.shape[0], ceil_div(weight.width(), kGroup)});
    values.expect_shape("values", {weight.shape[0], scales.width() * kGroup * bits / 8});
    require(values.dtype == ATOM_UINT8 && values.stride[1] == 1, "values must be consecutive bytes");
  }

  void run(Team& team) const override {
    team.for_rows(weight_.shape[0], weight_.width(), [&](int64_t first, int64_t end) {
      if (bits_ == 4) quantize_rows<4>(first, end);
      else quantize_rows<8>(first, end);
    });
  }

 private:
  template <int bits>
  void quantize_rows(int64_t first, int64_t end) const {
    const int64_t num_groups = scales_.width();
    const int64_t padded_groups = round_up(num_groups, kLanes);
    Scratch scratch;
    float* weights = scratch.floats(padded_groups * kGroup);
    float* transposed = scratch.floats(kGroup * kLanes);
    float* scales = scratch.floats(padded_groups);
    std::fill_n(weights, padded_groups * kGroup, 0.0f);
    for (int64_t row = first; row < end; row++) {
      widen(weight_.dtype, weight_.at(row), weight_.width(), weights);
      for (int64_t group = 0; group < num_groups; group += kLanes) {
        for (int64_t byte = 0; byte < kLanes * kGroup * weight_.item_size; byte += kCacheLine)
          prefetch_to_l2(weight_.at(row), (weight_.stride[0] + group * kGroup) * weight_.item_size + byte);
        transpose(weights + group * kGroup, kGroup, kLanes, kGroup, transposed, kLanes);
        store(scales + group, Rounding<bits>::best_scales(transposed));
      }
      // The codes are chosen for the scales as stored.
      narrow(scales, num_groups, scales_.dtype, scales_.at(row));
      widen(scales_.dtype, scales_.at(row), num_groups, scales);
      for (int64_t group = 0; group < num_groups; group += kLanes)
        store(scales + group, inverse_or_zero(load(scales + group)));
      for (int64_t k = 0; k < num_groups * kGroup; k += 2 * kLanes)
        Rounding<bits>::write_codes(weights + k, splat(scales[k / kGroup]), values_.at(row, k * bits / 8));
    }
  }

  Tensor values_, scales_, weight_;
  int64_t bits_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_quantize(AtomTensor values, AtomTensor scales, AtomTensor weight, int64_t bits) {
  return atom::create<atom::Quantize>(values, scales, weight, bits);
}
