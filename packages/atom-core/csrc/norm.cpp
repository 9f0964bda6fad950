#include <cmath>

#include "team.h"

namespace atom {

// Tensors are [tokens, heads, width]; a plain norm has one head. With a bias it is a layer norm.
class RmsNorm final : public Op {
 public:
  RmsNorm(const Tensor& out, const Tensor& x, const Tensor& weight, double epsilon, const Tensor& residual,
          double x_scale, const Tensor& bias)
      : out_(out), x_(x), weight_(weight), bias_(bias), residual_(residual), epsilon_(epsilon), x_scale_(x_scale) {
    x.expect_floats("x", {kAny, kAny, kAny});
    out.expect_floats("out", {x.shape[0], x.shape[1], x.width()});
    weight.expect_floats("weight", {x.width()});
    if (bias) bias.expect_floats("bias", {x.width()});
    if (residual) residual.expect_floats("residual", {x.shape[0], x.shape[1], x.width()});
  }

  void run(Team& team) const override {
    const int64_t heads = x_.shape[1], width = x_.width(), padded = round_up(width, kLanes);
    float *row = team.scratch(3 * padded), *addend = row + padded, *weight = addend + padded;
    widen(weight_.dtype, weight_.data, width, weight);
    team.for_each_row(x_.shape[0] * heads, [&](int64_t item) {
      const int64_t token = item / heads, head = item % heads;
      widen(x_.dtype, x_.at(token, head), width, row);
      if (residual_) {
        widen(residual_.dtype, residual_.at(token, head), width, addend);
        for (int64_t i = 0; i < padded; i += kLanes) store(row + i, load(row + i) * x_scale_ + load(addend + i));
        narrow(row, width, residual_.dtype, residual_.at(token, head));
      }
      if (bias_) center(row, width);
      Vec squares{};
      for (int64_t i = 0; i < padded; i += kLanes) squares += load(row + i) * load(row + i);
      const float scale = 1.0f / std::sqrt(sum(squares) / width + epsilon_);
      for (int64_t i = 0; i < padded; i += kLanes) store(row + i, load(row + i) * scale * load(weight + i));
      if (bias_) {
        widen(bias_.dtype, bias_.data, width, addend);
        for (int64_t i = 0; i < padded; i += kLanes) store(row + i, load(row + i) + load(addend + i));
      }
      narrow(row, width, out_.dtype, out_.at(token, head));
    });
  }

 private:
  static void center(float* row, int64_t width) {
    Vec total{};
    for (int64_t i = 0; i < width; i += kLanes) total += load(row + i);
    const float mean = sum(total) / width;
    for (int64_t i = 0; i < width; i++) row[i] -= mean;
  }

  Tensor out_, x_, weight_, bias_, residual_;
  float epsilon_, x_scale_;
};

extern "C" Object* atom_rms_norm(const Tensor& out, const Tensor& x, const Tensor& weight, double epsilon,
                                 const Tensor& residual, double x_scale) {
  return create<RmsNorm>(out, x, weight, epsilon, residual, x_scale, Tensor{});
}

extern "C" Object* atom_layer_norm(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias,
                                   double epsilon) {
  return create<RmsNorm>(out, x, weight, epsilon, Tensor{}, 1.0, bias);
}

}  // namespace atom
