// Chooses each token's experts from the router's logits, and weighs them.
#include <functional>
#include <numeric>

#include "runtime/op.h"
#include "vectors/lanes.h"
#include "vectors/math.h"

namespace atom {
namespace {

// Every merit is at least this, NaN included, which leaves minus infinity to mean "not available".
constexpr float kLowestMerit = std::numeric_limits<float>::lowest();

void pad_with_minus_infinity(float* values, int64_t count) {
  std::fill(values + count, values + round_up(count, kLanes), -kInfinity);
}

// Of padded values.
float greatest(const float* values, int64_t count) {
  Vec best = load(values);
  for (int64_t i = kLanes; i < count; i += kLanes) best = max(best, load(values + i));
  return max_lane(best);
}

// The first of the greatest, among padded merits.
int32_t take_best(float* merits, int64_t count) {
  const float best = greatest(merits, count);
  Vec negated_places = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes)
    negated_places = max(negated_places, load(merits + i) == best ? -(lane_numbers() + float(i)) : splat(-kInfinity));
  const int32_t place = -max_lane(negated_places);
  merits[place] = -kInfinity;
  return place;
}

void softmax(float* logits, int64_t count) {
  pad_with_minus_infinity(logits, count);
  const float row_max = greatest(logits, count);
  Vec row_sum{};
  for (int64_t i = 0; i < count; i += kLanes) {
    store(logits + i, exp(load(logits + i) - row_max));
    row_sum += load(logits + i);
  }
  for (int64_t i = 0; i < count; i += kLanes) store(logits + i, load(logits + i) / sum(row_sum));
}

class Route final : public FusingOp {
 public:
  Route(const Tensor& topk_ids, const Tensor& topk_weights, const Tensor& logits, const Tensor& bias,
        const AtomRouting& routing)
      : topk_ids_(topk_ids), topk_weights_(topk_weights), logits_(logits), bias_(bias), routing_(routing) {
    logits.expect_floats("logits", {kAny, kAny});
    topk_weights.expect_floats("topk_weights", {logits.shape[0], kAny});
    topk_ids.expect_integers("topk_ids", {logits.shape[0], topk_weights.width()});
    require(topk_ids.dtype == ATOM_INT32, "topk_ids must be int32");
    if (bias) bias.expect_floats("bias", {num_experts()});
    require(routing.num_groups > 0 && num_experts() % routing.num_groups == 0, num_experts(), " experts do not make ",
            routing.num_groups, " groups");
    require(routing.topk_groups > 0 && routing.topk_groups <= routing.num_groups &&
                top_k() <= routing.topk_groups * group_size(),
            "cannot choose ", top_k(), " experts from ", routing.topk_groups, " groups of ", group_size());
    require(routing.best_per_group > 0, "a group is ranked by at least one expert");
  }

  void run(Team& team) const override {
    constexpr int64_t kPassesForAChoice = 2;
    team.defer({.num_rows = logits_.shape[0],
                .row_size = num_experts() * top_k() * kPassesForAChoice,
                .tensors = {&topk_ids_, &topk_weights_, &logits_},
                .body = [this](int64_t first, int64_t end) { route_tokens(first, end); }});
  }

 private:
  int64_t num_experts() const { return logits_.width(); }
  int64_t top_k() const { return topk_ids_.width(); }
  int64_t group_size() const { return num_experts() / routing_.num_groups; }

  void route_tokens(int64_t first, int64_t end) const {
    Scratch scratch;
    float* scores = scratch.floats(num_experts());
    float* bias = scratch.floats(num_experts());
    float* merits = scratch.floats(num_experts());  // score plus bias, by which experts are chosen
    float* weights = scratch.floats(top_k());
    if (bias_) widen(bias_.dtype, bias_.data, num_experts(), bias);
    else std::fill_n(bias, round_up(num_experts(), kLanes), 0.0f);
    const bool bias_is_finite = all_finite(bias, num_experts());

    for (int64_t token = first; token < end; token++) {
      widen(logits_.dtype, logits_.at(token), num_experts(), scores);
      const bool finite = bias_is_finite && all_finite(scores, num_experts());
      score(scores);
      for (int64_t i = 0; i < num_experts(); i += kLanes)
        store(merits + i, max(load(scores + i) + load(bias + i), splat(kLowestMerit)));
      pad_with_minus_infinity(merits, num_experts());
      if (routing_.topk_groups < routing_.num_groups) drop_weak_groups(merits);

      float total = 1e-20f;
      for (int64_t k = 0; k < top_k(); k++) {
        const int32_t id = routing_.preset ? topk_ids_.integer(token, k) : take_best(merits, num_experts());
        require(id >= 0 && id < num_experts(), "expert id ", id, " is not one of the ", num_experts(), " experts");
        write(topk_ids_.at(token, k), id);
        weights[k] = scores[id];
        total += scores[id];
      }
      const float scale = routing_.renormalize ? routing_.scale / total : routing_.scale;
      for (int64_t k = 0; k < top_k(); k++) weights[k] *= finite ? scale : kNaN;
      narrow(weights, top_k(), topk_weights_.dtype, topk_weights_.at(token));
    }
  }

  // In place.
  void score(float* logits) const {
    switch (routing_.scoring) {
      case ATOM_SCORING_SOFTMAX:
        return softmax(logits, num_experts());
      case ATOM_SCORING_SIGMOID:
        for (int64_t i = 0; i < num_experts(); i += kLanes) store(logits + i, sigmoid(load(logits + i)));
        return;
      case ATOM_SCORING_SQRTSOFTPLUS:
        for (int64_t i = 0; i < num_experts(); i++) logits[i] = std::sqrt(softplus(logits[i]));
        return;
    }
  }

  void drop_weak_groups(float* merits) const {
    const int64_t size = group_size();
    const int64_t num_best = std::min(size, routing_.best_per_group);
    Scratch scratch;
    float* best = scratch.floats(num_best);
    float* group_merits = scratch.floats(routing_.num_groups);
    for (int64_t group = 0; group < routing_.num_groups; group++) {
      const float* members = merits + group * size;
      std::partial_sort_copy(members, members + size, best, best + num_best, std::greater<>());
      group_merits[group] = std::max(kLowestMerit, std::accumulate(best, best + num_best, 0.0f));
    }
    pad_with_minus_infinity(group_merits, routing_.num_groups);
    for (int64_t i = 0; i < routing_.topk_groups; i++) take_best(group_merits, routing_.num_groups);
    for (int64_t group = 0; group < routing_.num_groups; group++) {
      const bool taken = group_merits[group] == -kInfinity;
      if (!taken) std::fill_n(merits + group * size, size, -kInfinity);
    }
  }

  Tensor topk_ids_, topk_weights_, logits_, bias_;
  AtomRouting routing_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_route(AtomTensor topk_ids, AtomTensor topk_weights, AtomTensor logits, AtomTensor bias,
                       AtomRouting routing) {
  return atom::create<atom::Route>(topk_ids, topk_weights, logits, bias, routing);
}
