// Scores every cached row for each token, and selects the best.
#include <cmath>
#include <functional>

#include "rows.h"
#include "softmax_stream.h"

namespace atom {

class SelectRows final : public Op {
 public:
  SelectRows(const Tensor& selected, const Tensor& queries, const Tensor& weights, const Tensor& keys,
             const AttentionPlan* plan)
      : selected_(selected), queries_(queries), weights_(weights), keys_("keys", keys, plan, kAny) {
    queries.expect_floats("queries", {kAny, kAny, keys.width()});
    weights.expect_floats("weights", {queries.shape[0], queries.shape[1]});
    selected.expect_integers("selected", {queries.shape[0], kAny});
    require(selected.dtype == DType::int32 && selected.width() > 0 && !plan->window,
            "a selection is of at least one int32, from a cache with no window");
  }

  int64_t shared_floats() const override { return std::min(kPassTokens, queries_.shape[0]) * most_rows(); }

  void run(Team& team) const override {
    const int64_t real = keys_.plan->real_tokens, runs = ceil_div(most_rows(), kRunKeys);
    keys_.plan->check_fits(queries_.shape[0], keys_.cache);
    for (int64_t first = 0; first < queries_.shape[0]; first += kPassTokens) {
      const int64_t tokens = std::min(kPassTokens, queries_.shape[0] - first);
      auto visible = [&](int64_t i) { return first + i < real ? keys_.visible(first + i) : 0; };
      team.for_each(tokens * runs, [&](int64_t item) {
        const int64_t i = item / runs, begin = item % runs * kRunKeys;
        if (visible(i) > std::max(begin, selected_.width()))
          score(team, first + i, begin, std::min(begin + kRunKeys, visible(i)), team.shared() + i * most_rows());
      });
      team.for_each(tokens, [&](int64_t i) { select(team, first + i, visible(i), team.shared() + i * most_rows()); });
    }
  }

 private:
  static constexpr int64_t kPassTokens = 32, kRunKeys = 20 * kBlockKeys;

  int64_t most_rows() const { return keys_.plan->longest / keys_.ratio; }

  // Each lane is a head.
  void score(const Team& team, int64_t token, int64_t begin, int64_t end, float* scores) const {
    const int64_t heads = round_up(queries_.shape[1], kPanel), width = queries_.width(), stride = padded_stride(width);
    float *queries = team.scratch((2 * heads + kOuterRows) * stride + heads), *panels = queries + heads * stride;
    float *wide = panels + heads * stride, *weights = wide + kOuterRows * stride;
    std::fill_n(queries, heads * stride, 0.0f), std::fill_n(weights, heads, 0.0f);
    widen(weights_.dtype, weights_.at(token), weights_.width(), weights);
    for (int64_t head = 0; head < queries_.shape[1]; head++)
      widen(queries_.dtype, queries_.at(token, head), width, queries + head * stride);
    for (int64_t head = 0; head < heads; head += kPanel)
      transpose(queries + head * stride, stride, kPanel, width, panels + head * stride, kPanel);

    for (int64_t first = begin; first < end; first += kOuterRows) {
      const int64_t count = std::min(kOuterRows, end - first);
      Lookahead next;
      for (int64_t k = 0; k < count; k++)
        widen(keys_.cache.dtype, keys_.at(token, first + k), width, wide + k * stride);
      for (int64_t k = first + count; k < std::min(end, first + 2 * kOuterRows); k++)
        next.add(keys_.at(token, k), width * keys_.cache.item_size);
      Vec totals[kOuterRows] = {};
      for (int64_t head = 0; head < heads; head += kPanel) {
        next.fetch(ceil_div(kOuterRows * kPanel, heads));
        OuterTile<kOuterRows, 2> tile;
        tile.clear();
        tile.add(wide, stride, 1, panels + head * stride, kPanel, width);
        tile.each([&](int k, int v) {
          totals[k] += max(Vec{}, nan_unless_finite(tile.sums[k][v])) * load(weights + head + v * kLanes);
        });
      }
      for (int64_t k = 0; k < count; k++) scores[first + k] = sum(totals[k]);
    }
  }

  // In the order of the cache. Ties go to the earlier row.
  void select(const Team& team, int64_t token, int64_t visible, const float* scores) const {
    const int64_t wanted = selected_.width();
    int64_t taken = 0;
    auto take = [&](int32_t row) { write(selected_.at(token, taken++), row); };
    if (visible <= wanted) {
      while (taken < wanted) take(taken < visible ? taken : -1);
      return;
    }
    if (!std::all_of(scores, scores + visible, [](float score) { return std::isfinite(score); })) {
      while (taken < wanted) take(kUnranked);
      return;
    }
    float* ranked = team.scratch(visible);
    std::copy_n(scores, visible, ranked);
    std::nth_element(ranked, ranked + wanted - 1, ranked + visible, std::greater<>());
    const float lowest = ranked[wanted - 1];
    int64_t ties = std::count(ranked, ranked + wanted, lowest);
    for (int64_t row = 0; taken < wanted; row++)
      if (scores[row] > lowest || (scores[row] == lowest && ties-- > 0)) take(row);
  }

  Tensor selected_, queries_, weights_;
  Rows keys_;
};

extern "C" Object* atom_indexer_topk(const Tensor& selected, const Tensor& queries, const Tensor& weights,
                                    const Tensor& keys, const AttentionPlan* plan) {
  return create<SelectRows>(selected, queries, weights, keys, plan);
}

}  // namespace atom
