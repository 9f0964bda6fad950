// Causal attention over a paged cache, piece by piece of a plan.
#pragma once

#include "attention/plan.h"
#include "runtime/op.h"

namespace atom {

// `values` may be the leading channels of `keys`, as in absorbed MLA, and `out` may overlay `queries`.
struct PagedAttention {
  Tensor out, queries, keys, values, sinks;
  const AttentionPlan& plan;
  bool may_round;  // as Softmax takes it
  float scale;
  float soft_cap = 0;
  Tensor distance_bias = {};  // [heads][2 * reach + 1], only where a token's key has the slot of its own number

  void check() const;
  void run(Team& team) const;
};

// Writes zeros for the tokens that only pad the step.
void clear_padding(const Tensor& out, const AttentionPlan& plan);

}  // namespace atom
