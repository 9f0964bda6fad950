// Sorts the (token, choice) pairs of a step by expert.
#pragma once

#include <span>

#include "moe/table.h"
#include "runtime/scratch.h"

namespace atom {

// Each pair whose expert is local gets a slot. Slots are in the order of the experts, and then of the tokens.
class SortedPairs {
 public:
  static constexpr int32_t kNoSlot = -1;

  // Consecutive slots of one expert, few enough for one matmul.
  struct Batch {
    const Expert& expert;
    int64_t first_slot;
    std::span<const int32_t> tokens;
  };

  // `topk_ids` must be valid. It keeps its lists in `scratch`.
  SortedPairs(const ExpertTable& table, const Tensor& topk_ids, Scratch& scratch);

  const std::vector<Batch>& batches() const { return batches_; }
  int64_t num_slots() const { return num_slots_; }
  int32_t slot(int64_t token, int64_t choice) const { return slot_of_pair_[token * top_k_ + choice]; }

 private:
  int64_t top_k_;
  int32_t *slot_of_pair_, *token_of_slot_;
  int64_t num_slots_ = 0;
  std::vector<Batch> batches_;
};

}  // namespace atom
