// MLA (DeepSeek-V2) over a paged cache of latents. Its plan picks one of two forms for each token.
#pragma once

#include "attention/latent_plan.h"
#include "matmul/matmul.h"
#include "runtime/op.h"

namespace atom {

struct LatentAttention {
  Tensor out, queries, cache, topk_indices;
  Matrix kv_b_proj;  // for each head, the rows that make its key and then those that make its value
  const LatentPlan& plan;
  AtomLatentShape shape;
  float scale;

  bool may_round() const { return plan.may_round(out.dtype); }
  int64_t first_key_row(int64_t head) const { return head * (shape.qk_nope_head_dim + shape.v_head_dim); }
  int64_t first_value_row(int64_t head) const { return first_key_row(head) + shape.qk_nope_head_dim; }

  // Moves the queries into the latent space, attends to the cache as it is, and projects the results.
  void run_absorbed(Team& team) const;
  // Makes each head's keys and values from the cache, a chunk at a time, and attends to those.
  void run_expanded(Team& team) const;

  // Multiplies by some rows of kv_b_proj. `destination(token, channel)` is where a result goes, as `dtype`.
  template <class Destination>
  void project(const Microkernel& kernel, const Activations& x, int64_t first_row, int64_t num_rows, DType dtype,
               Destination&& destination) const {
    Scratch scratch;
    const Results results(x.num_tokens(), kernel.block_rows.best, scratch);
    for (int64_t channel = 0; channel < num_rows; channel += kernel.block_rows.best) {
      const int64_t count = std::min(kernel.block_rows.best, num_rows - channel);
      multiply(kernel,
               {.matrix = kv_b_proj, .first_row = first_row + channel, .num_rows = count, .x = x, .out = results});
      for (int64_t token = 0; token < x.num_tokens(); token++)
        narrow(results.row(token), count, dtype, destination(token, channel));
    }
  }
};

}  // namespace atom
