// The LoRAs' part of a pass of MLPs. It changes sums while they are still float32, inside the pass's own blocks, so a
// token with no LoRA gets the same bits as in a step with none. Each half of the MLPs needs one more phase.
#pragma once

#include <vector>

#include "matmul/blocks.h"
#include "moe/mlp_pass.h"

namespace atom {

// The updates of an MLP, whose outputs are those of gate, up and down side by side. With `num_experts` they are stacks.
std::vector<LowRank> list_mlp_updates(const AtomLowRank* updates, int64_t num_updates, int64_t hidden_size,
                                      int64_t intermediate_size, int64_t num_experts = kAny);

class LoraPass {
 public:
  // It keeps its latents and intermediates in `scratch`.
  LoraPass(const Tensor& x, const Tensor& token_loras, std::span<const MlpBatch> batches, Scratch& scratch);

  // In this order. A block's `matmul` is its batch.
  void project_inputs(Team& team) const { project_groups(team, inputs_.groups, inputs_.x_dtype); }
  void update_gates_and_ups(const Block& block, const Results& gates, const Results& ups) const;
  // The pass itself keeps them only packed, and perhaps rounded to 8 bits. `dtype` is float32, or else that of `x`.
  void keep_intermediates(const Block& block, DType dtype, const Results& activated) const;
  void project_intermediates(Team& team) const { project_groups(team, intermediates_.groups, intermediates_.x_dtype); }
  void update_outputs(const Block& block, const Results& outputs) const;

 private:
  // The groups of one half of the MLPs. Their places are in their batches.
  struct Half {
    DType x_dtype;
    std::vector<LoraGroup> groups;
    std::vector<size_t> starts{0};  // of each batch's, and then their end

    std::span<const LoraGroup> of(int64_t batch) const {
      return std::span(groups).subspan(starts[batch], starts[batch + 1] - starts[batch]);
    }
  };

  int64_t intermediate_size(int64_t batch) const { return batches_[batch].pattern.gate.rows(); }
  static void add(const Half& half, const Block& block, int64_t first_output, const Results& results);

  std::span<const MlpBatch> batches_;
  Half inputs_, intermediates_;
};

}  // namespace atom
