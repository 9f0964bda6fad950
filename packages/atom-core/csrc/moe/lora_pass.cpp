#include "moe/lora_pass.h"

#include <cstring>
#include <utility>

namespace atom {
namespace {

// The first of a group's members that a block has, and their end.
std::pair<int64_t, int64_t> members_in(const Block& block, const LoraGroup& group) {
  const auto num_before = [&](int64_t place) {
    return std::lower_bound(group.places, group.places + group.num_tokens, place) - group.places;
  };
  return {num_before(block.first_token), num_before(block.first_token + block.num_tokens)};
}

}  // namespace

std::vector<LowRank> list_mlp_updates(const AtomLowRank* updates, int64_t num_updates, int64_t hidden_size,
                                      int64_t intermediate_size, int64_t num_experts) {
  const int64_t first_down = 2 * intermediate_size;
  const auto is_edge = [&](int64_t output) {
    return output == 0 || output == intermediate_size || output == first_down;
  };
  std::vector<LowRank> listed = list_updates(updates, num_updates, first_down + hidden_size);
  for (const LowRank& update : listed) {
    const bool is_down = update.first_output == first_down && update.num_outputs() == hidden_size;
    require(is_down || (update.num_outputs() > 0 && is_edge(update.first_output) && is_edge(update.end_output())),
            "an update must have the outputs of gate, of up, of both, or of down");
    update.check(is_down ? intermediate_size : hidden_size, num_experts);
  }
  return listed;
}

LoraPass::LoraPass(const Tensor& x, const Tensor& token_loras, std::span<const MlpBatch> batches, Scratch& scratch)
    : batches_(batches) {
  inputs_.x_dtype = x.dtype;
  intermediates_.x_dtype = x.dtype == ATOM_BFLOAT16 ? ATOM_BFLOAT16 : ATOM_FLOAT32;  // float16 might overflow
  for (size_t index = 0; index < batches.size(); index++) {
    const MlpBatch& batch = batches[index];
    const int64_t size = batch.tokens.empty() ? x.shape[0] : batch.tokens.size();
    const int64_t row_bytes = intermediate_size(index) * float_size(intermediates_.x_dtype);
    const auto token_at = [&](int64_t place) { return batch.tokens.empty() ? place : batch.tokens[place]; };
    const auto lora_at = [&](int64_t place) { return token_loras.integer(token_at(place)); };
    for (const LowRank& update : batch.updates) {
      const bool is_down = update.first_output == 2 * intermediate_size(index);
      const auto x_at = [&](int64_t place) { return is_down ? scratch.take<char>(row_bytes) : x.at(token_at(place)); };
      add_groups((is_down ? intermediates_ : inputs_).groups, update, batch.expert, size, lora_at, x_at, scratch);
    }
    for (Half* half : {&inputs_, &intermediates_}) half->starts.push_back(half->groups.size());
  }
}

void LoraPass::update_gates_and_ups(const Block& block, const Results& gates, const Results& ups) const {
  add(inputs_, block, 0, gates);
  add(inputs_, block, intermediate_size(block.matmul), ups);
}

void LoraPass::keep_intermediates(const Block& block, DType dtype, const Results& activated) const {
  const DType kept = intermediates_.x_dtype;
  for (const LoraGroup& group : intermediates_.of(block.matmul))
    for (auto [member, end] = members_in(block, group); member < end; member++) {
      const float* from = activated.row(group.places[member] - block.first_token);
      char* to = group.x[member] + block.first_row * float_size(kept);
      if (dtype == kept) std::memcpy(to, from, block.num_rows * float_size(kept));
      else narrow(from, block.num_rows, kept, to);
    }
}

void LoraPass::update_outputs(const Block& block, const Results& outputs) const {
  add(intermediates_, block, 2 * intermediate_size(block.matmul), outputs);
}

// `first_output` is that of the projection which the block is a part of.
void LoraPass::add(const Half& half, const Block& block, int64_t first_output, const Results& results) {
  const auto out = [&](int64_t place) { return reinterpret_cast<char*>(results.row(place - block.first_token)); };
  for (const LoraGroup& group : half.of(block.matmul)) {
    const LowRank& update = *group.update;
    if (first_output < update.first_output || first_output >= update.end_output()) continue;
    const Columns outputs{.first = first_output - update.first_output + block.first_row, .count = block.num_rows};
    const auto [first, end] = members_in(block, group);
    if (first < end) group.add_up(first, end, outputs, ATOM_FLOAT32, out);
  }
}

}  // namespace atom
