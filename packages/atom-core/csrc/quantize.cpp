// Rounds weights to integers with one float16 scale for each 32. kernels/reference/quantize.py defines it.
#include "team.h"

namespace atom {

class Quantize final : public Op {
 public:
  Quantize(const Tensor& values, const Tensor& scales, const Tensor& weight, int64_t bits)
      : values_(values), scales_(scales), weight_(weight), bits_(bits) {
    require(bits == 4 || bits == 8, "weights are quantized to 4 or 8 bits");
    weight.expect_floats("weight", {kAny, kAny});
    scales.expect_floats("scales", {weight.shape[0], ceil_div(weight.width(), kGroup)});
    values.expect_shape("values", {weight.shape[0], scales.width() * kGroup * bits / 8});
    require(values.dtype == DType::uint8 && values.stride[1] == 1, "values must be consecutive bytes");
  }

  // Each lane is a group, so that nothing is summed across lanes.
  void run(Team& team) const override {
    const int64_t groups = scales_.width(), padded = round_up(groups, kLanes);
    float *row = team.scratch((padded + kLanes) * kGroup + padded), *lanes = row + padded * kGroup;
    float* scales = lanes + kLanes * kGroup;
    team.for_each_row(weight_.shape[0], [&](int64_t r) {
      std::fill_n(row, padded * kGroup, 0.0f);
      widen(weight_.dtype, weight_.at(r), weight_.width(), row);
      for (int64_t group = 0; group < groups; group += kLanes) {
        transpose(row + group * kGroup, kGroup, kLanes, kGroup, lanes, kLanes);
        store(scales + group, best_scales(lanes));
      }
      narrow(scales, groups, scales_.dtype, scales_.at(r));
      widen(scales_.dtype, scales_.at(r), groups, scales);
      for (int64_t i = 0; i < groups * kGroup; i += kLanes)
        store(row + i, levels(load(row + i), inverse(splat(scales[i / kGroup]))) + half());
      uint8_t* to = reinterpret_cast<uint8_t*>(values_.at(r));
      if (bits_ == 8) std::copy_n(row, values_.width(), to);
      else
        for (int64_t i = 0, end = values_.width(); i < end; i++) to[i] = int(row[2 * i] + 16 * row[2 * i + 1]);
    });
  }

 private:
  static constexpr int64_t kGroup = 32;

  float half() const { return 1 << (bits_ - 1); }
  static ATOM_INLINE Vec inverse(Vec scale) { return scale == 0.0f ? Vec{} : 1.0f / scale; }

  ATOM_INLINE Vec levels(Vec weights, Vec inverse_scale) const {
    constexpr float kRounder = 0x1.8p23f;
    return min(max(weights * inverse_scale, splat(-half())), splat(half() - 1)) + kRounder - kRounder;
  }

  Vec best_scales(const float* weights) const {
    Vec peak{}, mean_square{}, best{}, best_gain{};
    for (int64_t i = 0; i < kGroup; i++) {
      const Vec w = load(weights + i * kLanes);
      peak = w * w > peak * peak ? w : peak;
      mean_square += w * w * (1.0f / kGroup);
    }
    for (int step = -4; step <= 4; step++) {
      const Vec guess = inverse(peak) * -(half() + step / 4.0f);
      Vec along{}, squares{};
      for (int64_t i = 0; i < kGroup; i++) {
        const Vec w = load(weights + i * kLanes), level = levels(w, guess);
        const Vec weighted = bits_ == 4 ? (w * w + 8 * mean_square) * level : level;
        along += w * weighted, squares += level * weighted;
      }
      const Vec scale = along * inverse(squares), gain = scale * along;
      best = gain > best_gain ? scale : best;
      best_gain = max(gain, best_gain);
    }
    // No guess wins in a group that holds a NaN or an infinity, and a scale of 0 would pass it off as zeros.
    return mean_square < kInfinity ? best : splat(kNaN);
  }

  Tensor values_, scales_, weight_;
  int64_t bits_;
};

extern "C" Object* atom_quantize(const Tensor& values, const Tensor& scales, const Tensor& weight, int64_t bits) {
  return create<Quantize>(values, scales, weight, bits);
}

}  // namespace atom
