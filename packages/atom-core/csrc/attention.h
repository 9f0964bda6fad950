// Causal attention over a paged cache, piece by piece of a plan.
#pragma once

#include "attention_plan.h"

namespace atom {

// `values` may be the leading channels of `keys`, as in absorbed MLA, and `out` may overlay `queries`.
struct PagedAttention {
  Tensor out, queries, keys, values, sinks;
  const AttentionPlan& plan;
  float scale;

  static int64_t partial_floats(const AttentionPlan& plan, int64_t value_width);
  void check() const;
  void run(Team& team, float* partials) const;
};

void clear_padding(Team& team, const Tensor& out, const AttentionPlan& plan);

}  // namespace atom
