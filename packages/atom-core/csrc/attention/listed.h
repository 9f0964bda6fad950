// Attention of some heads of one token to a list of keys, as the sparse kinds need it.
#pragma once

#include <span>

#include "attention/softmax.h"

namespace atom {

// A list of a token's whole context gives the bits of dense attention.
struct ListedAttention {
  std::span<const char* const> keys, values;
  DType cache_dtype;
  Tensor out, queries, sinks;  // the first two may overlay each other
  bool may_round;
  float scale;

  // With no keys it writes NaN.
  void run(int64_t token, int64_t first_head, int64_t num_heads) const;
};

}  // namespace atom
