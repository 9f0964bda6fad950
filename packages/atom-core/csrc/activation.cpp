#include "team.h"

namespace atom {

// Tensors are [tokens, heads, width]. A gate of width 1 opens a whole head.
class Gate final : public Op {
 public:
  Gate(const Tensor& out, const Tensor& gate, const Tensor& up, bool silu, double limit)
      : out_(out), gate_(gate), up_(up), silu_(silu), limit_(limit) {
    up.expect_floats("up", {kAny, kAny, kAny});
    gate.expect_floats("gate", {up.shape[0], up.shape[1], !silu && gate.shape[2] == 1 ? 1 : up.width()});
    out.expect_floats("out", {up.shape[0], up.shape[1], up.width()});
  }

  void run(Team& team) const override {
    constexpr int64_t kRun = 1024;
    const int64_t runs = ceil_div(up_.width(), kRun), heads = up_.shape[1];
    float *gate = team.scratch(2 * kRun), *up = gate + kRun;
    const Vec limit = splat(limit_);
    team.for_each_row(up_.shape[0] * heads * runs, [&](int64_t item) {
      const int64_t token = item / runs / heads, head = item / runs % heads;
      const int64_t first = item % runs * kRun, count = std::min(kRun, up_.width() - first);
      if (gate_.width() == 1) std::fill_n(gate, round_up(count, kLanes), gate_.number(token, head));
      else widen(gate_.dtype, gate_.at(token, head, first), count, gate);
      widen(up_.dtype, up_.at(token, head, first), count, up);
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec opening = min(limit, load(gate + i)), value = max(-limit, min(limit, load(up + i)));
        store(gate + i, (silu_ ? opening * sigmoid(opening) : sigmoid(opening)) * value);
      }
      narrow(gate, count, out_.dtype, out_.at(token, head, first));
    });
  }

 private:
  Tensor out_, gate_, up_;
  bool silu_;
  float limit_;
};

extern "C" Object* atom_gated_silu(const Tensor& out, const Tensor& gate, const Tensor& up, double limit) {
  return create<Gate>(out, gate, up, true, limit);
}

extern "C" Object* atom_sigmoid_gate(const Tensor& x, const Tensor& gate) {
  return create<Gate>(x, gate, x, false, double(kInfinity));
}

}  // namespace atom
