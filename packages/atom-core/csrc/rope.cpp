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
  Rope(const Tensor& x, const Tensor& angles, bool interleaved) : x_(x), angles_(angles), interleaved_(interleaved) {
    x.expect_floats("x", {kAny, kAny, kAny});
    angles.expect_floats("angles", {x.shape[0], 2, kAny});
    require(2 * angles.width() <= x.width(), "cannot rotate ", 2 * angles.width(), " channels of a head of ",
            x.width());
  }

  void run(Team& team) const override {
    const int64_t pairs = angles_.width(), padded = round_up(pairs, kLanes);
    float *cosines = team.scratch(4 * padded), *sines = cosines + padded, *channels = sines + padded;
    team.for_each_row(x_.shape[0], [&](int64_t token) {
      widen(angles_.dtype, angles_.at(token, 0), pairs, cosines);
      widen(angles_.dtype, angles_.at(token, 1), pairs, sines);
      for (int64_t head = 0; head < x_.shape[1]; head++) {
        if (interleaved_) rotate_neighbours(x_.at(token, head), cosines, sines, channels);
        else rotate_halves(x_.at(token, head), cosines, sines, channels);
      }
    });
  }

 private:
  static ATOM_INLINE std::pair<Vec, Vec> rotate(Vec real, Vec imaginary, Vec cosine, Vec sine) {
    return {real * cosine - imaginary * sine, imaginary * cosine + real * sine};
  }

  void rotate_halves(char* head, const float* cosines, const float* sines, float* first) const {
    const int64_t pairs = angles_.width();
    float* second = first + round_up(pairs, kLanes);
    widen(x_.dtype, head, pairs, first);
    widen(x_.dtype, head + pairs * x_.item_size, pairs, second);
    for (int64_t i = 0; i < pairs; i += kLanes) {
      const auto [real, imaginary] = rotate(load(first + i), load(second + i), load(cosines + i), load(sines + i));
      store(first + i, real);
      store(second + i, imaginary);
    }
    narrow(first, pairs, x_.dtype, head);
    narrow(second, pairs, x_.dtype, head + pairs * x_.item_size);
  }

  void rotate_neighbours(char* head, const float* cosines, const float* sines, float* channels) const {
    constexpr auto zip_low = [](int i) { return i / 2 + i % 2 * int(kLanes); };
    constexpr auto zip_high = [](int i) { return i / 2 + i % 2 * int(kLanes) + int(kLanes) / 2; };
    const int64_t pairs = angles_.width();
    widen(x_.dtype, head, 2 * pairs, channels);
    for (int64_t i = 0; i < pairs; i += kLanes) {
      const Vec a = load(channels + 2 * i), b = load(channels + 2 * i + kLanes);
      const auto [real, imaginary] =
          rotate(shuffle<kEvens>(a, b), shuffle<kOdds>(a, b), load(cosines + i), load(sines + i));
      store(channels + 2 * i, shuffle<zip_low>(real, imaginary));
      store(channels + 2 * i + kLanes, shuffle<zip_high>(real, imaginary));
    }
    narrow(channels, 2 * pairs, x_.dtype, head);
  }

  Tensor x_, angles_;
  bool interleaved_;
};

extern "C" Object* atom_rope_angles(const Tensor& out, const Tensor& positions, const Tensor& frequencies,
                                    double scale) {
  return create<RopeAngles>(out, positions, frequencies, scale);
}

extern "C" Object* atom_rope(const Tensor& x, const Tensor& angles, int64_t interleaved) {
  return create<Rope>(x, angles, interleaved != 0);
}

}  // namespace atom
