// MiniMax's sparse attention: each KV head of a token chooses whole blocks of keys, and attends to those alone.
#include <cmath>
#include <numeric>

#include "attention/cached_rows.h"
#include "attention/listed.h"
#include "attention/paged.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

int64_t num_visible_blocks(const AttentionPlan& plan, int64_t token, int64_t block_size) {
  return token < plan.num_real_tokens ? plan.places[token].position / block_size + 1 : 0;
}

// Calls body(i, page, offset) for the keys of one block that a token sees.
template <class Body>
void for_each_key(const AttentionPlan& plan, int64_t token, int64_t block, int64_t block_size, Body&& body) {
  const AttentionPlan::TokenPlace& place = plan.places[token];
  const int64_t first = block * block_size;
  plan.for_each_key(place.page_origin, first, std::min(block_size, place.position + 1 - first), body);
}

void check_choice(const Tensor& topk_blocks, int64_t num_tokens, const AttentionPlan& plan, int64_t block_size) {
  topk_blocks.expect_integers("topk_blocks", {num_tokens, plan.num_kv_heads, kAny});
  require(topk_blocks.dtype == ATOM_INT32 && topk_blocks.width() > 0, "topk_blocks are at least one int32");
  require(block_size > 0 && !plan.window, "blocks need a size, and a cache with no window");
}

class BlockTopk final : public Op {
 public:
  BlockTopk(const Tensor& topk_blocks, const Tensor& queries, const Tensor& keys, AtomObject* plan,
            const AtomKeyBlocks& blocks)
      : topk_blocks_(topk_blocks),
        queries_(queries),
        keys_(keys),
        plan_(object_as<AttentionPlan>(plan)),
        blocks_(blocks) {
    keys.expect_floats("keys", {kAny, plan_.page_size, plan_.num_kv_heads, kAny});
    queries.expect_floats("queries", {kAny, plan_.num_kv_heads, keys.width()});
    check_choice(topk_blocks, queries.shape[0], plan_, blocks.size);
    require(blocks.num_local >= 0 && blocks.num_local <= top_k(), "the local blocks must fit among the chosen");
  }

  void run(Team& team) const override {
    plan_.check_fits(queries_.shape[0], keys_);
    const int64_t num_heads = plan_.num_kv_heads;
    const int64_t max_blocks = ceil_div(plan_.max_context, blocks_.size);
    const int64_t parts = max_blocks > top_k() ? ceil_div(max_blocks, kBlocksPerItem) : 0;
    for (int64_t first_token = 0; first_token < queries_.shape[0]; first_token += kTokensPerPass) {
      const int64_t num_tokens = std::min(kTokensPerPass, queries_.shape[0] - first_token);
      Scratch scratch;
      float* scores = scratch.floats(num_tokens * num_heads * max_blocks);
      auto scores_of = [&](int64_t i, int64_t head) { return scores + (i * num_heads + head) * max_blocks; };
      // An item takes every token of the pass, so that those of one prompt find its keys in the cache.
      team.for_each(num_heads * parts, [&](int64_t item) {
        const int64_t head = item / parts;
        for (int64_t i = 0; i < num_tokens; i++)
          score(first_token + i, head, item % parts * kBlocksPerItem, scores_of(i, head));
      });
      team.for_each(num_tokens, [&](int64_t i) {
        for (int64_t head = 0; head < num_heads; head++) choose(first_token + i, head, scores_of(i, head));
      });
    }
  }

 private:
  static constexpr int64_t kTokensPerPass = 32;  // bounds the memory for scores
  static constexpr int64_t kBlocksPerItem = 4;

  int64_t top_k() const { return topk_blocks_.width(); }

  // The local blocks need no score.
  void score(int64_t token, int64_t head, int64_t first_block, float* scores) const {
    const int64_t visible = num_visible_blocks(plan_, token, blocks_.size);
    if (visible <= top_k()) return;
    Scratch scratch;
    float* query = scratch.floats(keys_.width());
    widen(queries_.dtype, queries_.at(token, head), keys_.width(), query);
    const int64_t end_block = std::min(first_block + kBlocksPerItem, visible - blocks_.num_local);
    for (int64_t block = first_block; block < end_block; block++)
      with_float_type(keys_.dtype, [&]<class T>(T) { scores[block] = best_product<T>(query, token, block, head); });
  }

  // NaN if any product is not finite.
  template <class T>
  float best_product(const float* query, int64_t token, int64_t block, int64_t head) const {
    const int64_t head_dim = keys_.width();
    float best = -kInfinity;
    bool all_finite = true;
    auto visit = [&](int64_t, int64_t page, int64_t row) {
      const T* key = reinterpret_cast<const T*>(keys_.at(page, row, head));
      Vec products{};
      int64_t c = 0;
      for (; c + kLanes <= head_dim; c += kLanes) products += load(query + c) * load(key + c);
      if (c < head_dim) products += load(query + c) * load_first(key + c, head_dim - c);
      const float product = sum(products);
      all_finite &= std::isfinite(product);
      best = std::max(best, product);
    };
    for_each_key(plan_, token, block, blocks_.size, visit);
    return all_finite ? best : kNaN;
  }

  // Lists the best blocks in the order of the cache. Ties go to the earlier block.
  void choose(int64_t token, int64_t head, float* scores) const {
    const int64_t visible = num_visible_blocks(plan_, token, blocks_.size);
    auto set = [&](int64_t i, int32_t block) { write(topk_blocks_.at(token, head, i), block); };
    if (visible <= top_k()) {
      for (int64_t i = 0; i < top_k(); i++) set(i, i < visible ? i : -1);
      return;
    }
    std::fill(scores + visible - blocks_.num_local, scores + visible, kInfinity);
    if (std::any_of(scores, scores + visible, [](float score) { return std::isnan(score); })) {
      for (int64_t i = 0; i < top_k(); i++) set(i, kUnranked);
      return;
    }
    Scratch scratch;
    int32_t* ranked = scratch.take<int32_t>(visible);
    std::iota(ranked, ranked + visible, 0);
    std::nth_element(ranked, ranked + top_k(), ranked + visible,
                     [&](int32_t a, int32_t b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
    std::sort(ranked, ranked + top_k());
    for (int64_t i = 0; i < top_k(); i++) set(i, ranked[i]);
  }

  Tensor topk_blocks_, queries_, keys_;
  const AttentionPlan& plan_;
  AtomKeyBlocks blocks_;
};

class BlockAttention final : public Op {
 public:
  BlockAttention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values, AtomObject* plan,
                 float scale, const Tensor& topk_blocks, int64_t block_size)
      : attention_{.out = out,
                   .queries = queries,
                   .keys = keys,
                   .values = values,
                   .sinks = {},
                   .plan = object_as<AttentionPlan>(plan),
                   .may_round = object_as<AttentionPlan>(plan).may_round(out.dtype),
                   .scale = scale},
        topk_blocks_(topk_blocks),
        block_size_(block_size) {
    attention_.check();
    check_choice(topk_blocks, queries.shape[0], attention_.plan, block_size);
  }

  void run(Team& team) const override {
    const AttentionPlan& plan = attention_.plan;
    plan.check_fits(attention_.queries.shape[0], attention_.keys);
    // The dense kernel shares each key among many tokens.
    if (check_blocks_and_find_all_chosen()) attention_.run(team);
    else
      team.for_each(plan.num_real_tokens * plan.num_kv_heads,
                    [&](int64_t item) { attend(item % plan.num_real_tokens, item / plan.num_real_tokens); });
    clear_padding(attention_.out, plan);
  }

 private:
  int32_t chosen(int64_t token, int64_t head, int64_t i) const {
    return read<int32_t>(topk_blocks_.at(token, head, i));
  }

  bool check_blocks_and_find_all_chosen() const {
    const AttentionPlan& plan = attention_.plan;
    bool all_chosen = true;
    for (int64_t token = 0; token < plan.num_real_tokens; token++) {
      const int64_t visible = num_visible_blocks(plan, token, block_size_);
      all_chosen &= visible <= topk_blocks_.width();
      for (int64_t head = 0; head < plan.num_kv_heads; head++)
        for (int64_t i = 0; i < topk_blocks_.width(); i++) {
          const int32_t block = chosen(token, head, i);
          require(block < visible, "token ", token, " selects block ", block, ", but sees only ", visible);
          all_chosen &= block == (i < visible ? i : -1);
        }
    }
    return all_chosen;
  }

  void attend(int64_t token, int64_t head) const {
    Scratch scratch;
    const AttentionPlan& plan = attention_.plan;
    const int64_t most_keys = topk_blocks_.width() * std::min(block_size_, plan.max_context);
    const char** keys = scratch.take<const char*>(most_keys);
    const char** values = scratch.take<const char*>(most_keys);
    size_t count = 0;
    for (int64_t i = 0; i < topk_blocks_.width(); i++)
      if (const int32_t block = chosen(token, head, i); block >= 0)
        for_each_key(plan, token, block, block_size_, [&](int64_t, int64_t page, int64_t offset) {
          keys[count] = attention_.keys.at(page, offset, head);
          values[count++] = attention_.values.at(page, offset, head);
        });
    const ListedAttention listed{.keys = {keys, count},
                                 .values = {values, count},
                                 .cache_dtype = attention_.keys.dtype,
                                 .out = attention_.out,
                                 .queries = attention_.queries,
                                 .sinks = {},
                                 .may_round = attention_.may_round,
                                 .scale = attention_.scale};
    listed.run(token, head * plan.group_size, plan.group_size);
  }

  PagedAttention attention_;
  Tensor topk_blocks_;
  int64_t block_size_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_custom_block_topk(AtomTensor topk_blocks, AtomTensor queries, AtomTensor keys, AtomObject* plan,
                                   AtomKeyBlocks blocks) {
  return atom::create<atom::BlockTopk>(topk_blocks, queries, keys, plan, blocks);
}

AtomObject* atom_custom_block_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values,
                                        AtomObject* plan, float scale, AtomTensor topk_blocks, int64_t block_size) {
  return atom::create<atom::BlockAttention>(out, queries, keys, values, plan, scale, topk_blocks, block_size);
}
