// A cache of one head, read token by token. It has a row for each token, or if compressed for each block of tokens.
#pragma once

#include "attention/plan.h"

namespace atom {

// Fills the topk_indices of a token whose index scores are not all finite. kernels/interface.py defines it.
constexpr int32_t kUnranked = -2;

inline int64_t compress_ratio(const Tensor& cache, const AttentionPlan& plan) {
  require(cache.rank == 4 && cache.shape[1] > 0 && plan.page_size % cache.shape[1] == 0,
          "the rows of a page of the cache must divide the plan's ", plan.page_size, " tokens");
  return plan.page_size / cache.shape[1];
}

struct CachedRows {
  CachedRows() = default;
  CachedRows(const char* name, const Tensor& cache, const AttentionPlan& plan, int64_t head_dim)
      : cache(cache), plan(&plan), ratio(compress_ratio(cache, plan)) {
    cache.expect_floats(name, {kAny, kAny, 1, head_dim});
  }

  explicit operator bool() const { return plan != nullptr; }

  // How many rows of its request a token of the step sees.
  int64_t num_visible(int64_t token) const { return (plan->places[token].position + 1) / ratio; }

  const char* at(int64_t token, int64_t row) const {
    // A division of 32 bits is several times faster.
    const uint32_t rows_per_page = cache.shape[1];
    const uint32_t index = row;
    return cache.at(plan->pages[plan->places[token].page_origin + index / rows_per_page], index % rows_per_page);
  }

  Tensor cache;
  const AttentionPlan* plan = nullptr;
  int64_t ratio = 1;  // tokens to a row
};

}  // namespace atom
