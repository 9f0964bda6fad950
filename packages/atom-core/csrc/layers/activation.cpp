// Gates: a gated MLP's activation(gate, up), sigmoid(gate) * x, and gate * x.
#include "layers/activation.h"

#include "runtime/op.h"

namespace atom {
namespace {

enum class Gating { kActivation, kSigmoid, kPlain };

// Tensors are [num_tokens, num_heads, dim]. Without an activation the gate may be one value a head.
class Gate final : public FusingOp {
 public:
  Gate(const Tensor& out, const Tensor& gate, const Tensor& up, Gating gating, AtomActivation activation = {})
      : out_(out), gate_(gate), up_(up), gating_(gating), activation_(activation) {
    up.expect_floats("up", {kAny, kAny, kAny});
    const bool one_per_head = gating != Gating::kActivation && gate.shape[2] == 1;
    gate.expect_floats("gate", {up.shape[0], up.shape[1], one_per_head ? 1 : up.width()});
    out.expect_floats("out", {up.shape[0], up.shape[1], up.width()});
  }

  void run(Team& team) const override {
    team.defer({.num_rows = up_.shape[0],
                .row_size = up_.shape[1] * up_.width(),
                .tensors = {&out_, &gate_, &up_},
                .body = [this](int64_t first, int64_t end) {
                  for (int64_t token = first; token < end; token++)
                    for (int64_t head = 0; head < up_.shape[1]; head++)
                      for (int64_t channel = 0; channel < up_.width(); channel += kChunk)
                        run_chunk(token, head, channel);
                }});
  }

 private:
  static constexpr int64_t kChunk = 1024;  // channels at a time

  void run_chunk(int64_t token, int64_t head, int64_t channel) const {
    const int64_t count = std::min(kChunk, up_.width() - channel);
    alignas(kCacheLine) float gates[kChunk];
    alignas(kCacheLine) float ups[kChunk];
    if (gate_.width() == 1) std::fill_n(gates, round_up(count, kLanes), gate_.number(token, head));
    else widen(gate_.dtype, gate_.at(token, head, channel), count, gates);
    widen(up_.dtype, up_.at(token, head, channel), count, ups);

    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec gate = load(gates + i);
      const Vec up = load(ups + i);
      if (gating_ == Gating::kActivation) store(ups + i, activated(gate, up, activation_));
      else store(ups + i, (gating_ == Gating::kSigmoid ? sigmoid(gate) : gate) * up);
    }
    narrow(ups, count, out_.dtype, out_.at(token, head, channel));
  }

  Tensor out_, gate_, up_;
  Gating gating_;
  AtomActivation activation_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_gated_activation(AtomTensor out, AtomTensor gate, AtomTensor up, AtomActivation activation) {
  return atom::create<atom::Gate>(out, gate, up, atom::Gating::kActivation, activation);
}

AtomObject* atom_sigmoid_gate(AtomTensor x, AtomTensor gate) {
  return atom::create<atom::Gate>(x, gate, x, atom::Gating::kSigmoid);
}

AtomObject* atom_multiply(AtomTensor x, AtomTensor factors) {
  return atom::create<atom::Gate>(x, factors, x, atom::Gating::kPlain);
}
