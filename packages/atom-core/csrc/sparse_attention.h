// Attention in which all heads share their keys, and each token has keys of its own.
#pragma once

#include "rows.h"

namespace atom {

// A token sees its last `window` rows of `recent`, and the `selected` rows of `older`, or else all of those.
// Values are the leading channels of the keys.
struct SparseAttention {
  Rows recent, older;
  int64_t window;
  Tensor selected, sinks;
  float scale;

  // Row i of `queries` and of `out`, which may overlay them, is the token `tokens[i]`, or i if there is no list.
  void run(Team& team, const Tensor& out, const Tensor& queries, int64_t count, const int64_t* tokens) const;
};

}  // namespace atom
