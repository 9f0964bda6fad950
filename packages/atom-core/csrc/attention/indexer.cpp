// DeepSeek-V3.2's indexer: scores every cached row for each token, and lists the best.
#include <cmath>
#include <functional>

#include "attention/cached_rows.h"
#include "runtime/op.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

class IndexerTopk final : public Op {
 public:
  IndexerTopk(const Tensor& topk_indices, const Tensor& queries, const Tensor& head_weights, const Tensor& keys,
              AtomObject* plan)
      : topk_indices_(topk_indices),
        queries_(queries),
        head_weights_(head_weights),
        keys_("keys", keys, object_as<AttentionPlan>(plan), kAny) {
    queries.expect_floats("queries", {kAny, kAny, keys.width()});
    head_weights.expect_floats("head_weights", {queries.shape[0], queries.shape[1]});
    topk_indices.expect_integers("topk_indices", {queries.shape[0], kAny});
    require(topk_indices.dtype == ATOM_INT32 && index_topk() > 0 && !keys_.plan->window,
            "topk_indices are at least one int32, from a cache with no window");
  }

  void run(Team& team) const override {
    keys_.plan->check_fits(queries_.shape[0], keys_.cache);
    const int64_t max_rows = keys_.plan->max_context / keys_.ratio;
    const int64_t items_per_token = ceil_div(max_rows, kRowsPerItem);
    for (int64_t first_token = 0; first_token < queries_.shape[0]; first_token += kTokensPerPass) {
      const int64_t num_tokens = std::min(kTokensPerPass, queries_.shape[0] - first_token);
      Scratch scratch;
      float* scores = scratch.floats(num_tokens * max_rows);
      team.for_each(num_tokens * items_per_token, [&](int64_t item) {
        const int64_t i = item / items_per_token;
        const int64_t begin = item % items_per_token * kRowsPerItem;
        const int64_t visible = num_visible(first_token + i);
        if (visible > index_topk() && visible > begin)
          score(first_token + i, begin, std::min(begin + kRowsPerItem, visible), scores + i * max_rows);
      });
      team.for_each(num_tokens, [&](int64_t i) { choose(first_token + i, scores + i * max_rows); });
    }
  }

 private:
  static constexpr int64_t kTokensPerPass = 32;  // bounds the memory for scores
  static constexpr int64_t kRowsPerItem = 960;

  int64_t index_topk() const { return topk_indices_.width(); }
  int64_t num_visible(int64_t token) const {
    return token < keys_.plan->num_real_tokens ? keys_.num_visible(token) : 0;
  }

  // Each lane is a head.
  void score(int64_t token, int64_t begin, int64_t end, float* scores) const {
    const int64_t num_heads = queries_.shape[1];
    const int64_t padded_heads = round_up(num_heads, kPanel);
    const int64_t head_dim = queries_.width();
    const int64_t stride = padded_stride(head_dim);
    Scratch scratch;
    float* queries = scratch.floats(padded_heads * stride);
    float* query_panels = scratch.floats(padded_heads * stride);
    float* head_weights = scratch.floats(padded_heads);
    float* keys = scratch.floats(kOuterRows * stride);
    std::fill_n(queries, padded_heads * stride, 0.0f);
    std::fill_n(head_weights, padded_heads, 0.0f);
    widen(head_weights_.dtype, head_weights_.at(token), num_heads, head_weights);
    for (int64_t head = 0; head < num_heads; head++)
      widen(queries_.dtype, queries_.at(token, head), head_dim, queries + head * stride);
    for (int64_t head = 0; head < padded_heads; head += kPanel)
      transpose(queries + head * stride, stride, kPanel, head_dim, query_panels + head * stride, kPanel);

    for (int64_t first = begin; first < end; first += kOuterRows) {
      const int64_t num_keys = std::min(kOuterRows, end - first);
      for (int64_t k = 0; k < num_keys; k++) {
        widen(keys_.cache.dtype, keys_.at(token, first + k), head_dim, keys + k * stride);
        const char* later = keys_.at(token, std::min(first + k + kOuterRows, end - 1));
        for (int64_t byte = 0; byte < head_dim * keys_.cache.item_size; byte += kCacheLine) prefetch_to_l2(later, byte);
      }

      Vec totals[kOuterRows] = {};
      for (int64_t head = 0; head < padded_heads; head += kPanel) {
        OuterTile<kOuterRows, 2> tile;
        tile.clear();
        tile.add({.data = keys, .row_stride = stride}, {.data = query_panels + head * stride, .stride = kPanel},
                 head_dim);
        tile.each([&](int k, int v) {
          totals[k] += max(Vec{}, nan_unless_finite(tile.acc[k][v])) * load(head_weights + head + v * kLanes);
        });
      }
      for (int64_t k = 0; k < num_keys; k++) scores[first + k] = sum(totals[k]);
    }
  }

  // Lists the best rows in the order of the cache. Ties go to the earlier row.
  void choose(int64_t token, const float* scores) const {
    const int64_t visible = num_visible(token);
    const int64_t wanted = index_topk();
    auto set = [&](int64_t i, int32_t row) { write(topk_indices_.at(token, i), row); };
    if (visible <= wanted) {
      for (int64_t i = 0; i < wanted; i++) set(i, i < visible ? i : -1);
      return;
    }
    if (!std::all_of(scores, scores + visible, [](float score) { return std::isfinite(score); })) {
      for (int64_t i = 0; i < wanted; i++) set(i, kUnranked);
      return;
    }
    Scratch scratch;
    float* ranked = scratch.floats(visible);
    std::copy_n(scores, visible, ranked);
    std::nth_element(ranked, ranked + wanted - 1, ranked + visible, std::greater<>());
    const float threshold = ranked[wanted - 1];
    int64_t ties_left = std::count(ranked, ranked + wanted, threshold);
    int64_t taken = 0;
    for (int64_t row = 0; taken < wanted; row++)
      if (scores[row] > threshold || (scores[row] == threshold && ties_left-- > 0)) set(taken++, row);
  }

  Tensor topk_indices_, queries_, head_weights_;
  CachedRows keys_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_indexer_topk(AtomTensor topk_indices, AtomTensor queries, AtomTensor head_weights, AtomTensor keys,
                              AtomObject* plan) {
  return atom::create<atom::IndexerTopk>(topk_indices, queries, head_weights, keys, plan);
}
