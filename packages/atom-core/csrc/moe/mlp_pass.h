// Gated MLPs on some tokens, in two phases: gate and up with the activation, and then down. A dense layer has one MLP,
// and an MoE has one for each expert that was chosen. An item of work is a block of one matrix's rows, so uneven
// routing leaves no thread idle.
#pragma once

#include <span>

#include "layers/low_rank.h"
#include "moe/table.h"
#include "runtime/op.h"

namespace atom {

// One MLP, and the tokens that go through it.
struct MlpBatch {
  const Expert& mlp;
  const Expert& pattern;  // one that is like it, or itself
  const AtomActivation& activation;
  std::span<const int32_t> tokens;  // rows of x. With none listed, all in order.
  bool rounds_intermediate;         // to the dtype of x, where that is faster
  char* out;                        // a row for each of the tokens
  int64_t out_row_bytes;
  DType out_dtype;
  std::span<const LowRank> updates;  // of the step's LoRAs
  int64_t expert = 0;                // its place in those, if they are stacks
};

// `token_loras` is absent unless some batch has updates.
void run_mlps(Team& team, const Tensor& x, const Tensor& token_loras, std::span<const MlpBatch> batches);

}  // namespace atom
