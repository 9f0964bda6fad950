// LoRA (Hu et al., 2021): each token's outputs get the low-rank update of its own LoRA.
//
// One phase projects groups of tokens down to their latents, and a later one adds what those give. No sum depends on
// the other tokens.
#pragma once

#include <span>
#include <vector>

#include "matmul/transposed.h"
#include "runtime/op.h"

namespace atom {

// A matrix, or a stack with one for each expert.
struct Factor {
  explicit Factor(const Tensor& given);

  Matrix of(int64_t expert) const;

  Tensor stored;
  Matrix first;
};

struct LowRank {
  explicit LowRank(const AtomLowRank& given);

  int64_t rank() const { return down.first.rows(); }
  int64_t num_outputs() const { return up.first.columns; }
  int64_t end_output() const { return first_output + num_outputs(); }

  // With `num_experts`, the factors must be stacks.
  void check(int64_t num_inputs, int64_t num_experts = kAny) const;
  // Adds a token's `changes` to these of the update's outputs, which start at `out`, and applies any gains.
  void apply(const float* changes, Columns outputs, DType dtype, char* out) const;

  Factor down, up;
  Tensor gains, offsets;
  float scale;
  int64_t lora, first_output;
};

// Also refuses updates that leave the outputs, or that share some with another of their LoRA.
std::vector<LowRank> list_updates(const AtomLowRank* updates, int64_t num_updates, int64_t num_outputs);

// Some tokens of one LoRA, and one of its updates.
struct LoraGroup {
  static constexpr int64_t kMaxTokens = 4 * kDotInputs;

  // Updates some outputs of the members from `first` to `end`. `out(place)` is the address of a token's first.
  template <class Out>
  void add_up(int64_t first, int64_t end, Columns outputs, DType dtype, Out&& out) const {
    const int64_t stride = padded_stride(outputs.count);
    Scratch scratch;
    float* changes = scratch.floats((end - first) * stride);
    multiply_transposed({.matrix = update->up.of(expert),
                         .first_row = 0,
                         .num_rows = update->rank(),
                         .columns = outputs,
                         .num_tokens = end - first,
                         .x = latents + first * update->rank(),
                         .x_stride = update->rank(),
                         .out = changes,
                         .out_stride = stride});
    for (int64_t i = first; i < end; i++) update->apply(changes + (i - first) * stride, outputs, dtype, out(places[i]));
  }

  const LowRank* update;
  int64_t expert;  // 0 unless the factors are stacks
  float* latents;  // [tokens][rank]
  int64_t num_tokens = 0;
  int64_t places[kMaxTokens] = {};  // rising, among the tokens that the group was picked from
  char* x[kMaxTokens] = {};
};

// Picks the update's tokens from `num_places` into new groups. `lora_at` and `x_at` take a place.
template <class LoraAt, class InputAt>
void add_groups(std::vector<LoraGroup>& groups, const LowRank& update, int64_t expert, int64_t num_places,
                LoraAt&& lora_at, InputAt&& x_at, Scratch& scratch) {
  int64_t num_picked = 0;
  for (int64_t place = 0; place < num_places; place++) {
    if (lora_at(place) != update.lora) continue;
    if (num_picked++ % LoraGroup::kMaxTokens == 0)
      groups.push_back(
          {.update = &update, .expert = expert, .latents = scratch.floats(LoraGroup::kMaxTokens * update.rank())});
    LoraGroup& group = groups.back();
    group.places[group.num_tokens] = place;
    group.x[group.num_tokens++] = x_at(place);
  }
}

// The phase that fills the groups' latents.
void project_groups(Team& team, std::span<const LoraGroup> groups, DType x_dtype);

}  // namespace atom
