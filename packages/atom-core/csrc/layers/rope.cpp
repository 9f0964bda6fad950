// Rotary position embeddings (Su et al., 2021): the table of a step's angles, and the rotation.
#include <cmath>

#include "runtime/op.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

class RopeAngles final : public FusingOp {
 public:
  RopeAngles(const Tensor& out, const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& axes,
             int64_t offset, AtomGrowth growth)
      : out_(out), positions_(positions), frequencies_(frequencies), scale_(scale), offset_(offset), growth_(growth) {
    require(growth.period > 0, "the period of growth must be positive");
    require(!axes || growth.rate == 0, "growth takes only one axis");
    frequencies.expect_floats("frequencies", {kAny});
    axes_.resize(frequencies.width());
    if (axes) {
      positions.expect_integers("positions", {kAny, kAny});
      axes.expect_integers("axes", {frequencies.width()});
      for (int64_t i = 0; i < frequencies.width(); i++) {
        axes_[i] = axes.integer(i);
        require(axes_[i] >= 0 && axes_[i] < positions.width(), "positions have no axis ", axes_[i]);
      }
    } else {
      positions.expect_integers("positions", {kAny});
    }
    out.expect_floats("out", {positions.shape[0], 2, frequencies.width()});
  }

  void run(Team& team) const override {
    constexpr int64_t kCostOfAnAngle = 32;  // scalar trigonometry, against one element of a vector loop
    team.defer({.num_rows = positions_.shape[0],
                .row_size = frequencies_.width() * kCostOfAnAngle,
                .tensors = {&out_, &positions_},
                .body = [this](int64_t first, int64_t end) { run_tokens(first, end); }});
  }

 private:
  void run_tokens(int64_t first, int64_t end) const {
    const int64_t num_pairs = frequencies_.width();
    Scratch scratch;
    float* frequencies = scratch.floats(num_pairs);
    float* cosines = scratch.floats(num_pairs);
    float* sines = scratch.floats(num_pairs);
    widen(frequencies_.dtype, frequencies_.data, num_pairs, frequencies);
    for (int64_t token = first; token < end; token++) {
      const float scale = scale_ * growth_of(token);
      for (int64_t i = 0; i < num_pairs; i++) {
        const float angle = float(positions_.integer(token, axes_[i]) + offset_) * frequencies[i];
        cosines[i] = std::cos(angle) * scale;
        sines[i] = std::sin(angle) * scale;
      }
      narrow(cosines, num_pairs, out_.dtype, out_.at(token, 0));
      narrow(sines, num_pairs, out_.dtype, out_.at(token, 1));
    }
  }

  float growth_of(int64_t token) const {
    if (growth_.rate == 0) return 1;
    const int64_t periods = (positions_.integer(token) + offset_) / growth_.period;
    return 1 + growth_.rate * std::log1p(float(periods));
  }

  Tensor out_, positions_, frequencies_;
  std::vector<int64_t> axes_;
  float scale_;
  int64_t offset_;
  AtomGrowth growth_;
};

struct Complex {
  Vec real, imaginary;
};

// One token's cosines and sines.
struct Rotation {
  float *cosines, *sines;

  ATOM_INLINE Complex apply(Complex x, int64_t first_pair) const {
    const Vec cosine = load(cosines + first_pair);
    const Vec sine = load(sines + first_pair);
    return {x.real * cosine - x.imaginary * sine, x.imaginary * cosine + x.real * sine};
  }
};

class Rope final : public FusingOp {
 public:
  Rope(const Tensor& x, const Tensor& cos_sin, bool interleaved) : x_(x), cos_sin_(cos_sin), interleaved_(interleaved) {
    x.expect_floats("x", {kAny, kAny, kAny});
    cos_sin.expect_floats("cos_sin", {x.shape[0], 2, kAny});
    require(2 * num_pairs() <= x.width(), "cannot rotate ", 2 * num_pairs(), " channels of a head of ", x.width());
  }

  void run(Team& team) const override {
    team.defer({.num_rows = x_.shape[0],
                .row_size = x_.shape[1] * 2 * num_pairs(),
                .tensors = {&x_, &cos_sin_},
                .body = [this](int64_t first, int64_t end) { run_tokens(first, end); }});
  }

 private:
  int64_t num_pairs() const { return cos_sin_.width(); }

  void run_tokens(int64_t first, int64_t end) const {
    Scratch scratch;
    const Rotation rotation{.cosines = scratch.floats(num_pairs()), .sines = scratch.floats(num_pairs())};
    float* channels = scratch.floats(2 * round_up(num_pairs(), kLanes));
    for (int64_t token = first; token < end; token++) {
      widen(cos_sin_.dtype, cos_sin_.at(token, 0), num_pairs(), rotation.cosines);
      widen(cos_sin_.dtype, cos_sin_.at(token, 1), num_pairs(), rotation.sines);
      for (int64_t head = 0; head < x_.shape[1]; head++) {
        if (interleaved_) rotate_neighbours(x_.at(token, head), rotation, channels);
        else rotate_halves(x_.at(token, head), rotation, channels);
      }
    }
  }

  void rotate_halves(char* head, Rotation rotation, float* channels) const {
    const int64_t half = num_pairs();
    char* second_half = head + half * x_.item_size;
    float* reals = channels;
    float* imaginaries = channels + round_up(half, kLanes);
    widen(x_.dtype, head, half, reals);
    widen(x_.dtype, second_half, half, imaginaries);
    for (int64_t i = 0; i < half; i += kLanes) {
      const Complex rotated = rotation.apply({load(reals + i), load(imaginaries + i)}, i);
      store(reals + i, rotated.real);
      store(imaginaries + i, rotated.imaginary);
    }
    narrow(reals, half, x_.dtype, head);
    narrow(imaginaries, half, x_.dtype, second_half);
  }

  void rotate_neighbours(char* head, Rotation rotation, float* channels) const {
    constexpr auto zip_low = [](int i) { return i / 2 + i % 2 * int(kLanes); };
    constexpr auto zip_high = [](int i) { return i / 2 + i % 2 * int(kLanes) + int(kLanes) / 2; };
    const int64_t rotary_dim = 2 * num_pairs();
    widen(x_.dtype, head, rotary_dim, channels);
    for (int64_t i = 0; i < rotary_dim; i += 2 * kLanes) {
      const Vec low = load(channels + i);
      const Vec high = load(channels + i + kLanes);
      const Complex rotated = rotation.apply({shuffle<kEvens>(low, high), shuffle<kOdds>(low, high)}, i / 2);
      store(channels + i, shuffle<zip_low>(rotated.real, rotated.imaginary));
      store(channels + i + kLanes, shuffle<zip_high>(rotated.real, rotated.imaginary));
    }
    narrow(channels, rotary_dim, x_.dtype, head);
  }

  Tensor x_, cos_sin_;
  bool interleaved_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_rope_angles(AtomTensor out, AtomTensor positions, AtomTensor frequencies, float scale, AtomTensor axes,
                             int64_t offset, AtomGrowth growth) {
  return atom::create<atom::RopeAngles>(out, positions, frequencies, scale, axes, offset, growth);
}

AtomObject* atom_rope(AtomTensor x, AtomTensor cos_sin, bool interleaved) {
  return atom::create<atom::Rope>(x, cos_sin, interleaved);
}
