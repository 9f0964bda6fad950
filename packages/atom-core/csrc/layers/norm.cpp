// RMSNorm, fused with the residual's addition, and LayerNorm.
#include <cmath>

#include "runtime/op.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

// Tensors are [num_tokens, num_heads, dim], and a plain norm has one head. With a bias it is a LayerNorm.
class Norm final : public FusingOp {
 public:
  Norm(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon,
       const Tensor& residual, float x_scale)
      : out_(out), x_(x), weight_(weight), bias_(bias), residual_(residual), epsilon_(epsilon), x_scale_(x_scale) {
    x.expect_floats("x", {kAny, kAny, kAny});
    out.expect_floats("out", {x.shape[0], x.shape[1], x.width()});
    weight.expect_floats("weight", {x.width()});
    if (bias) bias.expect_floats("bias", {x.width()});
    if (residual) residual.expect_floats("residual", {x.shape[0], x.shape[1], x.width()});
  }

  void run(Team& team) const override {
    const int64_t num_heads = x_.shape[1];
    team.defer({.num_rows = x_.shape[0],
                .row_size = num_heads * x_.width(),
                .tensors = {&out_, &x_, &residual_},
                .body = [=, this](int64_t first, int64_t end) { run_rows(first * num_heads, end * num_heads); }});
  }

 private:
  void run_rows(int64_t first, int64_t end) const {
    const int64_t num_heads = x_.shape[1];
    const int64_t dim = x_.width();
    Scratch scratch;
    float* row = scratch.floats(dim);
    float* addend = scratch.floats(dim);
    float* weight = scratch.floats(dim);
    widen(weight_.dtype, weight_.data, dim, weight);

    for (int64_t index = first; index < end; index++) {
      const int64_t token = index / num_heads;
      const int64_t head = index % num_heads;
      widen(x_.dtype, x_.at(token, head), dim, row);
      if (residual_) {
        widen(residual_.dtype, residual_.at(token, head), dim, addend);
        for (int64_t i = 0; i < dim; i += kLanes) store(row + i, load(row + i) * x_scale_ + load(addend + i));
        narrow(row, dim, residual_.dtype, residual_.at(token, head));
      }
      if (bias_) subtract_mean(row, dim);
      Vec squares{};
      for (int64_t i = 0; i < dim; i += kLanes) squares += load(row + i) * load(row + i);
      const float inverse_rms = 1.0f / std::sqrt(sum(squares) / dim + epsilon_);
      for (int64_t i = 0; i < dim; i += kLanes) store(row + i, load(row + i) * inverse_rms * load(weight + i));
      if (bias_) {
        widen(bias_.dtype, bias_.data, dim, addend);
        for (int64_t i = 0; i < dim; i += kLanes) store(row + i, load(row + i) + load(addend + i));
      }
      narrow(row, dim, out_.dtype, out_.at(token, head));
    }
  }

  static void subtract_mean(float* row, int64_t dim) {
    Vec total{};
    for (int64_t i = 0; i < dim; i += kLanes) total += load(row + i);
    const float mean = sum(total) / dim;
    for (int64_t i = 0; i < dim; i++) row[i] -= mean;
  }

  Tensor out_, x_, weight_, bias_, residual_;
  float epsilon_, x_scale_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_rms_norm(AtomTensor out, AtomTensor x, AtomTensor weight, float epsilon, AtomTensor residual,
                          float x_scale) {
  return atom::create<atom::Norm>(out, x, weight, /*bias=*/AtomTensor{}, epsilon, residual, x_scale);
}

AtomObject* atom_layer_norm(AtomTensor out, AtomTensor x, AtomTensor weight, AtomTensor bias, float epsilon) {
  return atom::create<atom::Norm>(out, x, weight, bias, epsilon, /*residual=*/AtomTensor{}, /*x_scale=*/1.0f);
}
