// A model's soft cap and multiplier for its logits.
#include "decoding/rules.h"
#include "vectors/math.h"

namespace atom {
namespace {

class ScaleLogits final : public Op {
 public:
  ScaleLogits(const Tensor& logits, float cap, float factor) : logits_(logits), cap_(cap), factor_(factor) {
    expect_scores(logits, "logits", {kAny, kAny});
  }

  void run(Team& team) const override {
    const int64_t parts_per_row = ceil_div(logits_.width(), kPart);
    team.for_each(logits_.shape[0] * parts_per_row, [&](int64_t item) {
      const int64_t first = item % parts_per_row * kPart;
      const Scores part(logits_.at(item / parts_per_row, first), std::min(kPart, logits_.width() - first));
      // tanh alone would hide an overflow.
      part.transform([&](int64_t, Vec x) { return (cap_ ? tanh(x / cap_) * cap_ + x * 0.0f : x) * factor_; });
    });
  }

 private:
  static constexpr int64_t kPart = 16384;

  Tensor logits_;
  float cap_, factor_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_scale_logits(AtomTensor logits, float cap, float factor) {
  return atom::create<atom::ScaleLogits>(logits, cap, factor);
}
