// Pools each finished run of tokens into one row, channel by channel, by a softmax over the run.
#include "rows.h"

namespace atom {

class PoolRuns final : public Op {
 public:
  PoolRuns(const Tensor& out, const Tensor& values, const Tensor& gates, const AttentionPlan* plan, const Tensor& bias)
      : out_(out), bias_(bias), values_("values", values, plan, kAny), gates_("gates", gates, plan, values.width()) {
    out.expect_floats("out", {kAny, kAny});
    bias.expect_floats("bias", {kAny, values.width()});
    require(values.width() == out.width() || values.width() == 2 * out.width(), "a row pools one run, or two");
    require(out.width() > 0 && bias.shape[0] > 0 && values_.ratio == 1 && gates_.ratio == 1 &&
                (!plan->window || plan->window >= runs() * bias.shape[0]),
            "the cache must keep every token that a row pools");
  }

  void run(Team& team) const override {
    const AttentionPlan& plan = *values_.plan;
    for (const Rows* rows : {&values_, &gates_}) plan.check_fits(out_.shape[0], rows->cache);
    const int64_t width = out_.width(), padded = round_up(width, kLanes), ratio = bias_.shape[0];
    float *pooled = team.scratch(6 * padded), *highest = pooled + padded, *weight = highest + padded;
    float *value = weight + padded, *gate = value + padded, *bias = gate + padded;
    team.for_each_row(out_.shape[0], [&](int64_t token) {
      const int64_t end = token < plan.real_tokens ? values_.visible(token) : 0;
      std::fill_n(pooled, padded, 0.0f);
      if (end && end % ratio == 0) {
        std::fill_n(highest, padded, std::numeric_limits<float>::lowest()), std::fill_n(weight, padded, 0.0f);
        for (int64_t row = std::max<int64_t>(0, end - runs() * ratio); row < end; row++) {
          // With two runs, a token's first channels serve the next row, and its last ones its own.
          const int64_t channel = row >= end - ratio ? (runs() - 1) * width : 0;
          widen(values_.cache.dtype, values_.at(token, row) + channel * values_.cache.item_size, width, value);
          widen(gates_.cache.dtype, gates_.at(token, row) + channel * gates_.cache.item_size, width, gate);
          widen(bias_.dtype, bias_.at(row % ratio, channel), width, bias);
          for (int64_t i = 0; i < padded; i += kLanes) {
            const Vec score = nan_unless_finite(load(gate + i) + load(bias + i));
            const Vec peak = max(score, load(highest + i));
            const Vec fade = exp(load(highest + i) - peak), share = exp(score - peak);
            store(pooled + i, load(pooled + i) * fade + load(value + i) * share);
            store(weight + i, load(weight + i) * fade + share);
            store(highest + i, peak);
          }
        }
        for (int64_t i = 0; i < padded; i += kLanes) store(pooled + i, load(pooled + i) / load(weight + i));
      }
      narrow(pooled, width, out_.dtype, out_.at(token));
    });
  }

 private:
  int64_t runs() const { return bias_.width() / out_.width(); }

  Tensor out_, bias_;
  Rows values_, gates_;
};

extern "C" Object* atom_compress_tokens(const Tensor& out, const Tensor& values, const Tensor& gates,
                                  const AttentionPlan* plan, const Tensor& bias) {
  return create<PoolRuns>(out, values, gates, plan, bias);
}

}  // namespace atom
