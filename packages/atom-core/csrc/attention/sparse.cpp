#include "attention/sparse.h"

#include <span>

#include "attention/listed.h"
#include "attention/paged.h"

namespace atom {
namespace {

// The addresses of the rows that one token reads, or none if the indexer could not choose.
std::span<const char*> list_keys(const SparseAttention& op, int64_t token, Scratch& scratch) {
  const int64_t recent_end = op.recent ? op.recent.num_visible(token) : 0;
  const int64_t num_recent = std::min(recent_end, op.window);
  const int64_t num_visible = op.indexed ? op.indexed.num_visible(token) : 0;
  const int64_t num_candidates = op.indexed && op.topk_indices ? op.topk_indices.width() : num_visible;
  const char** keys = scratch.take<const char*>(num_recent + num_candidates);
  size_t count = 0;
  for (int64_t row = recent_end - num_recent; row < recent_end; row++) keys[count++] = op.recent.at(token, row);
  for (int64_t i = 0; i < num_candidates; i++) {
    const int64_t row = op.topk_indices ? op.topk_indices.integer(token, i) : i;
    require(row < num_visible, "token ", token, " selects row ", row, ", but sees only ", num_visible);
    if (row == kUnranked) return {};
    if (row >= 0) keys[count++] = op.indexed.at(token, row);
  }
  return {keys, count};
}

class SharedKeyAttention final : public Op {
 public:
  SharedKeyAttention(const Tensor& out, const Tensor& queries, const Tensor& recent, AtomObject* recent_plan,
                     int64_t window, const Tensor& compressed, AtomObject* compressed_plan, const Tensor& topk_indices,
                     float scale, const Tensor& sinks)
      : out_(out),
        queries_(queries),
        attention_{.window = window,
                   .topk_indices = topk_indices,
                   .sinks = sinks,
                   .may_round = object_as<AttentionPlan>(recent_plan).may_round(out.dtype),
                   .scale = scale} {
    queries.expect_floats("queries", {kAny, kAny, kAny});
    const int64_t head_dim = queries.width();
    out.expect_floats("out", {queries.shape[0], queries.shape[1], head_dim});
    attention_.recent = CachedRows("recent", recent, object_as<AttentionPlan>(recent_plan), head_dim);
    const int64_t kept = attention_.recent.plan->window;
    require(window > 0 && attention_.recent.ratio == 1 && (!kept || window <= kept),
            "the cache of recent tokens must keep the window of ", window);
    if (compressed) {
      attention_.indexed = CachedRows("compressed", compressed, object_as<AttentionPlan>(compressed_plan), head_dim);
      require(compressed.dtype == recent.dtype && !attention_.indexed.plan->window,
              "the compressed rows need the dtype of the recent ones, and no window");
    }
    if (topk_indices) topk_indices.expect_integers("topk_indices", {queries.shape[0], kAny});
    if (sinks) sinks.expect_floats("sinks", {queries.shape[1]});
  }

  void run(Team& team) const override {
    const AttentionPlan& plan = *attention_.recent.plan;
    plan.check_fits(queries_.shape[0], attention_.recent.cache);
    if (const CachedRows& compressed = attention_.indexed) {
      compressed.plan->check_fits(queries_.shape[0], compressed.cache);
      require(compressed.plan->num_real_tokens == plan.num_real_tokens, "the two plans are of different steps");
    }
    attention_.run(team, out_, queries_, plan.num_real_tokens, /*tokens=*/nullptr);
    clear_padding(out_, plan);
  }

 private:
  Tensor out_, queries_;
  SparseAttention attention_;
};

}  // namespace

void SparseAttention::run(Team& team, const Tensor& out, const Tensor& queries, int64_t num_tokens,
                          const int64_t* tokens) const {
  constexpr int64_t kMaxHeadsPerItem = 128;
  constexpr int64_t kMinHeadsPerItem = 8;
  const int64_t num_heads = queries.shape[1];
  if (num_tokens == 0 || num_heads == 0) return;
  // Threads divide a token's heads only as far as they must, since each packs the keys again.
  const int64_t threads_per_token = ceil_div(team.size(), num_tokens);
  const int64_t heads_per_item = std::clamp(ceil_div(num_heads, threads_per_token), kMinHeadsPerItem, kMaxHeadsPerItem);
  const int64_t items_per_token = ceil_div(num_heads, heads_per_item);

  team.for_each(num_tokens * items_per_token, [&](int64_t item) {
    const int64_t i = item / items_per_token;
    const int64_t first_head = item % items_per_token * heads_per_item;
    Scratch scratch;
    const std::span<const char*> keys = list_keys(*this, tokens ? tokens[i] : i, scratch);
    const ListedAttention listed{.keys = keys,
                                 .values = keys,
                                 .cache_dtype = (indexed ? indexed : recent).cache.dtype,
                                 .out = out,
                                 .queries = queries,
                                 .sinks = sinks,
                                 .may_round = may_round,
                                 .scale = scale};
    listed.run(i, first_head, std::min(heads_per_item, num_heads - first_head));
  });
}

}  // namespace atom

AtomObject* atom_shared_key_attention(AtomTensor out, AtomTensor queries, AtomTensor recent, AtomObject* recent_plan,
                                      int64_t window, AtomTensor compressed, AtomObject* compressed_plan,
                                      AtomTensor topk_indices, float scale, AtomTensor sinks) {
  return atom::create<atom::SharedKeyAttention>(out, queries, recent, recent_plan, window, compressed, compressed_plan,
                                                topk_indices, scale, sinks);
}
