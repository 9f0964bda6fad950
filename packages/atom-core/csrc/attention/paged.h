// Causal attention over a paged cache, piece by piece of a plan.
#pragma once

#include <span>

#include "attention/plan.h"
#include "runtime/op.h"

namespace atom {

// `values` may be the leading channels of `keys`, as in absorbed MLA, and `out` may overlay `queries`.
struct PagedAttention {
  Tensor out, queries, keys, values, sinks;
  const AttentionPlan& plan;
  float scale;
  float soft_cap = 0;

  void check() const;
  void run(Team& team) const;
  // The same, but the merging of split contexts is deferred. `scratch` must last until that is done.
  void start(Team& team, Scratch& scratch) const;
  // On the calling thread: one KV head of one token, over the keys of all these pieces. With none it writes NaN.
  void attend_token(int64_t token, int64_t kv_head, std::span<const AttentionPlan::Piece> pieces) const;
};

// Writes zeros for the tokens that only pad the step.
void clear_padding(const Tensor& out, const AttentionPlan& plan);

}  // namespace atom
