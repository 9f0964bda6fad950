// out = x * factor + addend, which is also a copy, a multiplier and a sum.
#include "runtime/op.h"

namespace atom {
namespace {

// Tensors are [num_tokens, num_heads, dim].
class Scale final : public FusingOp {
 public:
  Scale(const Tensor& out, const Tensor& x, float factor, const Tensor& addend)
      : out_(out), x_(x), addend_(addend), factor_(factor) {
    x.expect_floats("x", {kAny, kAny, kAny});
    out.expect_floats("out", {x.shape[0], x.shape[1], x.width()});
    if (addend) addend.expect_floats("addend", {x.shape[0], x.shape[1], x.width()});
  }

  void run(Team& team) const override {
    team.defer({.num_rows = x_.shape[0],
                .row_size = x_.shape[1] * x_.width(),
                .tensors = {&out_, &x_, &addend_},
                .body = [this](int64_t first, int64_t end) { run_tokens(first, end); }});
  }

 private:
  void run_tokens(int64_t first, int64_t end) const {
    const int64_t dim = x_.width();
    Scratch scratch;
    float* row = scratch.floats(dim);
    float* addend = scratch.floats(dim);
    std::fill_n(addend, round_up(dim, kLanes), 0.0f);
    for (int64_t token = first; token < end; token++)
      for (int64_t head = 0; head < x_.shape[1]; head++) {
        widen(x_.dtype, x_.at(token, head), dim, row);
        if (addend_) widen(addend_.dtype, addend_.at(token, head), dim, addend);
        for (int64_t i = 0; i < dim; i += kLanes) store(row + i, load(row + i) * factor_ + load(addend + i));
        narrow(row, dim, out_.dtype, out_.at(token, head));
      }
  }

  Tensor out_, x_, addend_;
  float factor_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_scale(AtomTensor out, AtomTensor x, float factor, AtomTensor addend) {
  return atom::create<atom::Scale>(out, x, factor, addend);
}
