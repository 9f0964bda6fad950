// Rotary position embeddings (Su et al., 2021): the table of a step's angles, and the rotation.
#include <cmath>

#include "runtime/op.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

class RopeAngles final : public Op {
 public:
  RopeAngles(const Tensor& out, const Tensor& positions, const Tensor& frequencies, float scale)
      : out_(out), positions_(positions), frequencies_(frequencies), scale_(scale) {
    positions.expect_integers("positions", {kAny});
    frequencies.expect_floats("frequencies", {kAny});
    out.expect_floats("out", {positions.shape[0], 2, frequencies.width()});
  }

  void run(Team& team) const override {
    constexpr int64_t kCostOfAnAngle = 32;  // scalar trigonometry, against one element of a vector loop
    const int64_t num_pairs = frequencies_.width();
    team.for_rows(positions_.shape[0], num_pairs * kCostOfAnAngle, [&](int64_t first, int64_t end) {
      Scratch scratch;
      float* frequencies = scratch.floats(num_pairs);
      float* cosines = scratch.floats(num_pairs);
      float* sines = scratch.floats(num_pairs);
      widen(frequencies_.dtype, frequencies_.data, num_pairs, frequencies);
      for (int64_t token = first; token < end; token++) {
        const float position = positions_.integer(token);
        for (int64_t i = 0; i < num_pairs; i++) {
          const float angle = position * frequencies[i];
          cosines[i] = std::cos(angle) * scale_;
          sines[i] = std::sin(angle) * scale_;
        }
        narrow(cosines, num_pairs, out_.dtype, out_.at(token, 0));
        narrow(sines, num_pairs, out_.dtype, out_.at(token, 1));
      }
    });
  }

 private:
  Tensor out_, positions_, frequencies_;
  float scale_;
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

class Rope final : public Op {
 public:
  Rope(const Tensor& x, const Tensor& cos_sin, bool interleaved) : x_(x), cos_sin_(cos_sin), interleaved_(interleaved) {
    x.expect_floats("x", {kAny, kAny, kAny});
    cos_sin.expect_floats("cos_sin", {x.shape[0], 2, kAny});
    require(2 * num_pairs() <= x.width(), "cannot rotate ", 2 * num_pairs(), " channels of a head of ", x.width());
  }

  void run(Team& team) const override {
    const int64_t num_heads = x_.shape[1];
    team.for_rows(x_.shape[0], num_heads * 2 * num_pairs(), [&](int64_t first, int64_t end) {
      Scratch scratch;
      const Rotation rotation{.cosines = scratch.floats(num_pairs()), .sines = scratch.floats(num_pairs())};
      float* channels = scratch.floats(2 * round_up(num_pairs(), kLanes));
      for (int64_t token = first; token < end; token++) {
        widen(cos_sin_.dtype, cos_sin_.at(token, 0), num_pairs(), rotation.cosines);
        widen(cos_sin_.dtype, cos_sin_.at(token, 1), num_pairs(), rotation.sines);
        for (int64_t head = 0; head < num_heads; head++) {
          if (interleaved_) rotate_neighbours(x_.at(token, head), rotation, channels);
          else rotate_halves(x_.at(token, head), rotation, channels);
        }
      }
    });
  }

 private:
  int64_t num_pairs() const { return cos_sin_.width(); }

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

AtomObject* atom_rope_angles(AtomTensor out, AtomTensor positions, AtomTensor frequencies, float scale) {
  return atom::create<atom::RopeAngles>(out, positions, frequencies, scale);
}

AtomObject* atom_rope(AtomTensor x, AtomTensor cos_sin, bool interleaved) {
  return atom::create<atom::Rope>(x, cos_sin, interleaved);
}
