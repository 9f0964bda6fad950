// GroupNorm (Wu and He, 2018) of images whose channels come last, fused with the SiLU that usually follows it.
#include <cmath>

#include "runtime/op.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int64_t kChunkPixels = 128;  // fixed, so that no sum depends on the threads

struct Moments {
  double sum = 0, sum_of_squares = 0;
};

// Tensors are [num_images, num_pixels, channels].
class GroupNorm final : public Op {
 public:
  GroupNorm(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t num_groups,
            float epsilon, bool silu)
      : out_(out), x_(x), weight_(weight), bias_(bias), num_groups_(num_groups), epsilon_(epsilon), silu_(silu) {
    x.expect_floats("x", {kAny, kAny, kAny});
    out.expect_floats("out", {x.shape[0], x.shape[1], x.width()});
    weight.expect_floats("weight", {x.width()});
    bias.expect_floats("bias", {x.width()});
    require(num_groups > 0 && num_groups <= x.width() && x.width() % num_groups == 0, x.width(),
            " channels do not make ", num_groups, " groups");
  }

  void run(Team& team) const override {
    const int64_t num_chunks = ceil_div(x_.shape[1], kChunkPixels);
    std::vector<Moments> moments(num_chunks * num_groups_);
    Scratch scratch;
    float* scales = scratch.floats(x_.width());
    float* shifts = scratch.floats(x_.width());
    for (int64_t image = 0; image < x_.shape[0]; image++) {
      team.for_each(num_chunks, [&](int64_t chunk) { measure(image, chunk, &moments[chunk * num_groups_]); });
      find_terms(moments, scales, shifts);
      team.for_rows(x_.shape[1], x_.width(),
                    [&](int64_t first, int64_t end) { normalize(image, first, end, scales, shifts); });
    }
  }

 private:
  int64_t group_size() const { return x_.width() / num_groups_; }

  // Float32 sums distances from the chunk's first pixel, so that a large mean does not swamp the variance.
  void measure(int64_t image, int64_t chunk, Moments* groups) const {
    const int64_t channels = x_.width();
    const int64_t first = chunk * kChunkPixels;
    const int64_t count = std::min(kChunkPixels, x_.shape[1] - first);
    Scratch scratch;
    float* origins = scratch.floats(channels);
    float* row = scratch.floats(channels);
    float* sums = scratch.floats(channels);
    float* squares = scratch.floats(channels);
    std::fill_n(sums, round_up(channels, kLanes), 0.0f);
    std::fill_n(squares, round_up(channels, kLanes), 0.0f);
    widen(x_.dtype, x_.at(image, first), channels, origins);
    for (int64_t pixel = first + 1; pixel < first + count; pixel++) {
      widen(x_.dtype, x_.at(image, pixel), channels, row);
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vec distance = load(row + c) - load(origins + c);
        store(sums + c, load(sums + c) + distance);
        store(squares + c, load(squares + c) + distance * distance);
      }
    }
    for (int64_t group = 0; group < num_groups_; group++) {
      Moments total;
      for (int64_t c = group * group_size(); c < (group + 1) * group_size(); c++) {
        const double origin = origins[c];
        total.sum += sums[c] + count * origin;
        total.sum_of_squares += squares[c] + origin * (2.0 * sums[c] + count * origin);
      }
      groups[group] = total;
    }
  }

  // A channel's result is its input times its scale, plus its shift.
  void find_terms(const std::vector<Moments>& moments, float* scales, float* shifts) const {
    widen(weight_.dtype, weight_.data, x_.width(), scales);
    widen(bias_.dtype, bias_.data, x_.width(), shifts);
    const double count = x_.shape[1] * group_size();
    for (int64_t group = 0; group < num_groups_; group++) {
      Moments total;
      for (int64_t i = group; i < std::ssize(moments); i += num_groups_) {
        total.sum += moments[i].sum;
        total.sum_of_squares += moments[i].sum_of_squares;
      }
      const double mean = total.sum / count;
      const double variance = std::max(total.sum_of_squares / count - mean * mean, 0.0);
      const double inverse_deviation = 1 / std::sqrt(variance + epsilon_);
      for (int64_t c = group * group_size(); c < (group + 1) * group_size(); c++) {
        scales[c] *= inverse_deviation;
        shifts[c] -= mean * scales[c];
      }
    }
  }

  void normalize(int64_t image, int64_t first, int64_t end, const float* scales, const float* shifts) const {
    const int64_t channels = x_.width();
    Scratch scratch;
    float* row = scratch.floats(channels);
    for (int64_t pixel = first; pixel < end; pixel++) {
      widen(x_.dtype, x_.at(image, pixel), channels, row);
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vec normalized = multiply_add(load(row + c), load(scales + c), load(shifts + c));
        store(row + c, silu_ ? normalized * sigmoid(normalized) : normalized);
      }
      narrow(row, channels, out_.dtype, out_.at(image, pixel));
    }
  }

  Tensor out_, x_, weight_, bias_;
  int64_t num_groups_;
  float epsilon_;
  bool silu_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_custom_group_norm(AtomTensor out, AtomTensor x, AtomTensor weight, AtomTensor bias, int64_t num_groups,
                                   float epsilon, bool silu) {
  return atom::create<atom::GroupNorm>(out, x, weight, bias, num_groups, epsilon, silu);
}
