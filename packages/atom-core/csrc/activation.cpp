#include "team.h"

namespace atom {

class GatedSilu final : public Op {
 public:
  GatedSilu(const Tensor& out, const Tensor& gate, const Tensor& up) : out_(out), gate_(gate), up_(up) {
    gate.expect_floats("gate", {kAny, kAny});
    up.expect_floats("up", {gate.shape[0], gate.width()});
    out.expect_floats("out", {gate.shape[0], gate.width()});
  }

  void run(Team& team) const override {
    constexpr int64_t kRun = 1024;
    const int64_t runs = ceil_div(gate_.width(), kRun);
    float *gate = team.scratch(2 * kRun), *up = gate + kRun;
    team.for_each_row(gate_.shape[0] * runs, [&](int64_t item) {
      const int64_t token = item / runs, first = item % runs * kRun, count = std::min(kRun, gate_.width() - first);
      widen(gate_.dtype, gate_.at(token, first), count, gate);
      widen(up_.dtype, up_.at(token, first), count, up);
      for (int64_t i = 0; i < count; i += kLanes)
        store(gate + i, load(gate + i) * sigmoid(load(gate + i)) * load(up + i));
      narrow(gate, count, out_.dtype, out_.at(token, first));
    });
  }

 private:
  Tensor out_, gate_, up_;
};

extern "C" Object* atom_gated_silu(const Tensor& out, const Tensor& gate, const Tensor& up) {
  return create<GatedSilu>(out, gate, up);
}

}  // namespace atom
