#include <cmath>

#include "team.h"

namespace atom {

class RopeAngles final : public Op {
 public:
  RopeAngles(const Tensor& out, const Tensor& positions, const Tensor& frequencies, double scale)
      : out_(out), positions_(positions), frequencies_(frequencies), scale_(scale) {
    positions.expect_integers("positions", {kAny});
    frequencies.expect_floats("frequencies", {kAny});
    out.expect_floats("out", {positions.shape[0], 2, frequencies.width()});
  }

  void run(Team& team) const override {
    const int64_t pairs = frequencies_.width(), padded = round_up(pairs, kLanes);
    float *frequencies = team.scratch(3 * padded), *cosines = frequencies + padded, *sines = cosines + padded;
    widen(frequencies_.dtype, frequencies_.data, pairs, frequencies);
    team.for_each_row(positions_.shape[0], [&](int64_t token) {
      const float position = positions_.integer(token);
      for (int64_t i = 0; i < pairs; i++) {
        const float angle = position * frequencies[i];
        cosines[i] = std::cos(angle) * scale_;
        sines[i] = std::sin(angle) * scale_;
      }
      narrow(cosines, pairs, out_.dtype, out_.at(token, 0));
      narrow(sines, pairs, out_.dtype, out_.at(token, 1));
    });
  }

 private:
  Tensor out_, positions_, frequencies_;
  float scale_;
};

class Rope final : public Op {
 public:
  Rope(const Tensor& x, const Tensor& angles) : x_(x), angles_(angles) {
    x.expect_floats("x", {kAny, kAny, kAny});
    angles.expect_floats("angles", {x.shape[0], 2, kAny});
    require(2 * angles.width() <= x.width(), "cannot rotate ", 2 * angles.width(), " channels of a head of ",
            x.width());
  }

  void run(Team& team) const override {
    const int64_t pairs = angles_.width(), padded = round_up(pairs, kLanes);
    float *cosines = team.scratch(4 * padded), *sines = cosines + padded, *real = sines + padded,
          *imaginary = real + padded;
    team.for_each_row(x_.shape[0], [&](int64_t token) {
      widen(angles_.dtype, angles_.at(token, 0), pairs, cosines);
      widen(angles_.dtype, angles_.at(token, 1), pairs, sines);
      for (int64_t head = 0; head < x_.shape[1]; head++) {
        widen(x_.dtype, x_.at(token, head), pairs, real);
        widen(x_.dtype, x_.at(token, head, pairs), pairs, imaginary);
        for (int64_t i = 0; i < padded; i += kLanes) {
          const Vec a = load(real + i), b = load(imaginary + i), cosine = load(cosines + i), sine = load(sines + i);
          store(real + i, a * cosine - b * sine);
          store(imaginary + i, b * cosine + a * sine);
        }
        narrow(real, pairs, x_.dtype, x_.at(token, head));
        narrow(imaginary, pairs, x_.dtype, x_.at(token, head, pairs));
      }
    });
  }

 private:
  Tensor x_, angles_;
};

extern "C" Object* atom_rope_angles(const Tensor& out, const Tensor& positions, const Tensor& frequencies,
                                    double scale) {
  return create<RopeAngles>(out, positions, frequencies, scale);
}

extern "C" Object* atom_rope(const Tensor& x, const Tensor& angles) { return create<Rope>(x, angles); }

}  // namespace atom
