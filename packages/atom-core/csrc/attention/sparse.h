// Attention in which all heads share their keys, and each token has keys of its own.
#pragma once

#include "attention/cached_rows.h"
#include "runtime/op.h"

namespace atom {

// A token sees its last `window` rows of `recent`, and of `indexed` those in `topk_indices`, or else all.
// Either cache may be absent. Values are the leading channels of the keys.
struct SparseAttention {
  CachedRows recent = {};
  int64_t window = 0;
  CachedRows indexed = {};
  Tensor topk_indices = {};
  Tensor sinks = {};
  bool may_round;  // as Softmax takes it
  float scale;

  // Row i of `queries` and of `out`, which may overlay them, is the token `tokens[i]`, or i if there is no list.
  void run(Team& team, const Tensor& out, const Tensor& queries, int64_t num_tokens, const int64_t* tokens) const;
};

}  // namespace atom
