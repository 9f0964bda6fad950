// A cache of one head, read token by token. It has a row for each token, or for each run of `ratio` tokens.
#pragma once

#include "attention_plan.h"

namespace atom {

// Fills the selection of a token whose index scores are not all finite. kernels/interface.py defines it.
constexpr int32_t kUnranked = -2;

inline int64_t tokens_per_row(const Tensor& cache, const AttentionPlan& plan) {
  require(cache.rank == 4 && cache.shape[1] > 0 && plan.page_size % cache.shape[1] == 0,
          "the rows of a page of the cache must divide the plan's ", plan.page_size, " tokens");
  return plan.page_size / cache.shape[1];
}

struct Rows {
  Rows() = default;
  Rows(const char* name, const Tensor& cache, const AttentionPlan* plan, int64_t width)
      : cache(cache), plan(plan), ratio(tokens_per_row(cache, *plan)) {
    cache.expect_floats(name, {kAny, kAny, 1, width});
  }

  int64_t visible(int64_t token) const { return (plan->places[token].position + 1) / ratio; }

  const char* at(int64_t token, int64_t row) const {
    const uint32_t per_page = cache.shape[1], index = row;
    return cache.at(plan->pages[plan->places[token].page_origin + index / per_page], index % per_page);
  }

  Tensor cache{};
  const AttentionPlan* plan = nullptr;
  int64_t ratio = 1;
};

}  // namespace atom
