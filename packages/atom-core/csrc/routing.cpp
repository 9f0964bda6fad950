#include <cmath>
#include <functional>
#include <numeric>

#include "team.h"

namespace atom {

// kernels/moe.py defines these.
struct Routing {
  enum Scoring : int64_t { softmax, sigmoid, sqrt_softplus } scoring;
  int64_t groups, top_groups, best_per_group, renormalize, preset;
  double scale;
};

class Route final : public Op {
 public:
  Route(const Tensor& ids, const Tensor& weights, const Tensor& logits, const Tensor& bias, const Routing& routing)
      : ids_(ids), weights_(weights), logits_(logits), bias_(bias), routing_(routing) {
    logits.expect_floats("logits", {kAny, kAny});
    weights.expect_floats("weights", {logits.shape[0], kAny});
    ids.expect_integers("ids", {logits.shape[0], weights.width()});
    require(ids.dtype == DType::int32, "ids must be int32");
    const int64_t experts = logits.width();
    if (bias) bias.expect_floats("bias", {experts});
    require(routing.groups > 0 && experts % routing.groups == 0, experts, " experts do not make ", routing.groups,
            " groups");
    const int64_t group = experts / routing.groups;
    require(routing.top_groups > 0 && routing.top_groups <= routing.groups && ids.width() <= routing.top_groups * group,
            "cannot choose ", ids.width(), " experts from ", routing.top_groups, " groups of ", group);
    require(routing.best_per_group > 0, "a group is ranked by at least one expert");
  }

  void run(Team& team) const override {
    const int64_t experts = logits_.width(), padded = round_up(experts, kLanes), chosen = ids_.width();
    float *scores = team.scratch(6 * padded), *bias = scores + padded, *ranks = bias + padded;
    float *weights = ranks + padded, *spare = weights + padded;
    if (bias_) widen(bias_.dtype, bias_.data, experts, bias);
    else std::fill_n(bias, padded, 0.0f);
    const bool bias_is_finite = all_finite(bias, experts);

    team.for_each_row(logits_.shape[0], [&](int64_t token) {
      widen(logits_.dtype, logits_.at(token), experts, scores);
      const bool finite = bias_is_finite && all_finite(scores, experts);
      score(scores);
      for (int64_t i = 0; i < padded; i += kLanes)
        store(ranks + i, max(load(scores + i) + load(bias + i), splat(kLowest)));
      if (routing_.top_groups < routing_.groups) drop_weak_groups(ranks, spare, spare + padded);

      float total = 1e-20f;
      for (int64_t k = 0; k < chosen; k++) {
        const int32_t expert = routing_.preset ? ids_.integer(token, k) : take_best(ranks, experts);
        require(expert >= 0 && expert < experts, "expert id ", expert, " is not one of the ", experts, " experts");
        write(ids_.at(token, k), expert);
        total += weights[k] = scores[expert];
      }
      const float scale = routing_.renormalize ? routing_.scale / total : routing_.scale;
      for (int64_t k = 0; k < chosen; k++) weights[k] *= finite ? scale : kNaN;
      narrow(weights, chosen, weights_.dtype, weights_.at(token));
    });
  }

 private:
  // Ranks are at least this, NaN included, which leaves -infinity to mean taken.
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  static int32_t take_best(float* ranks, int64_t count) {
    float* best = std::max_element(ranks, ranks + count);
    *best = -kInfinity;
    return best - ranks;
  }

  void score(float* logits) const {
    const int64_t experts = logits_.width(), padded = round_up(experts, kLanes);
    if (routing_.scoring == Routing::sqrt_softplus) {
      for (float* x = logits; x < logits + experts; x++) *x = std::sqrt(*x > 20 ? *x : std::log1p(std::exp(*x)));
      return;
    }
    if (routing_.scoring == Routing::sigmoid) {
      for (int64_t i = 0; i < padded; i += kLanes) store(logits + i, sigmoid(load(logits + i)));
      return;
    }
    std::fill(logits + experts, logits + padded, -kInfinity);
    const float highest = *std::max_element(logits, logits + experts);
    Vec total{};
    for (int64_t i = 0; i < padded; i += kLanes) {
      store(logits + i, exp(load(logits + i) - highest));
      total += load(logits + i);
    }
    for (int64_t i = 0; i < padded; i += kLanes) store(logits + i, load(logits + i) / sum(total));
  }

  void drop_weak_groups(float* ranks, float* sorted, float* merits) const {
    const int64_t size = logits_.width() / routing_.groups, best = std::min(size, routing_.best_per_group);
    for (int64_t group = 0; group < routing_.groups; group++) {
      std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, sorted, sorted + best, std::greater<>());
      merits[group] = std::max(kLowest, std::accumulate(sorted, sorted + best, 0.0f));
    }
    for (int64_t kept = 0; kept < routing_.top_groups; kept++) take_best(merits, routing_.groups);
    for (int64_t group = 0; group < routing_.groups; group++)
      if (merits[group] != -kInfinity) std::fill_n(ranks + group * size, size, -kInfinity);
  }

  Tensor ids_, weights_, logits_, bias_;
  Routing routing_;
};

extern "C" Object* atom_route(const Tensor& ids, const Tensor& weights, const Tensor& logits, const Tensor& bias,
                              Routing::Scoring scoring, int64_t groups, int64_t top_groups, int64_t best_per_group,
                              int64_t renormalize, int64_t preset, double scale) {
  return create<Route>(ids, weights, logits, bias,
                       Routing{scoring, groups, top_groups, best_per_group, renormalize, preset, scale});
}

}  // namespace atom
