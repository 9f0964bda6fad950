// GELU (Hendrycks and Gimpel, 2016) in place, in its exact form or with a tanh.
#include "runtime/op.h"
#include "vectors/math.h"

namespace atom {
namespace {

// The normal distribution function, by formula 26.2.17 of Abramowitz and Stegun. It is within 1e-7.
ATOM_INLINE Vec normal_cdf(Vec x) {
  constexpr float kDensityAtZero = 0.39894228f;
  const Vec t = 1.0f / (1.0f + 0.2316419f * max(-x, x));
  Vec series = splat(1.330274429f);
  ATOM_UNROLL for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = series * t + term;
  const Vec tail = kDensityAtZero * exp(-0.5f * x * x) * series * t;
  return x < 0.0f ? tail : 1.0f - tail;
}

// (1 + tanh(y)) / 2 is sigmoid(2 y).
ATOM_INLINE Vec normal_cdf_by_tanh(Vec x) {
  constexpr float kSlope = 1.5957691216f;  // 2 sqrt(2 / pi)
  return sigmoid(x * (kSlope + kSlope * 0.044715f * x * x));
}

class Gelu final : public FusingOp {
 public:
  Gelu(const Tensor& x, bool by_tanh) : x_(x), by_tanh_(by_tanh) { x.expect_floats("x", {kAny, kAny}); }

  void run(Team& team) const override {
    team.defer(
        {.num_rows = x_.shape[0], .row_size = x_.width(), .tensors = {&x_}, .body = [this](int64_t first, int64_t end) {
           run_tokens(first, end);
         }});
  }

 private:
  void run_tokens(int64_t first, int64_t end) const {
    const int64_t dim = x_.width();
    Scratch scratch;
    float* row = scratch.floats(dim);
    for (int64_t token = first; token < end; token++) {
      widen(x_.dtype, x_.at(token), dim, row);
      for (int64_t i = 0; i < dim; i += kLanes) {
        const Vec x = load(row + i);
        store(row + i, x * (by_tanh_ ? normal_cdf_by_tanh(x) : normal_cdf(x)));
      }
      narrow(row, dim, x_.dtype, x_.at(token));
    }
  }

  Tensor x_;
  bool by_tanh_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_gelu(AtomTensor x, bool by_tanh) { return atom::create<atom::Gelu>(x, by_tanh); }
