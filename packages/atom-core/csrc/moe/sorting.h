// Sorts the (token, choice) pairs of a step by expert.
#pragma once

#include <span>

#include "moe/table.h"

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

  // Takes some rows of `topk_ids`, which must be valid. Tokens are then counted from the first of them.
  SortedPairs(const ExpertTable& table, const Tensor& topk_ids, int64_t first_token, int64_t num_tokens);

  const std::vector<Batch>& batches() const { return batches_; }
  int64_t num_slots() const { return token_of_slot_.size(); }
  int32_t slot(int64_t token, int64_t choice) const { return slot_of_pair_[token * top_k_ + choice]; }

 private:
  int64_t top_k_;
  std::vector<int32_t> slot_of_pair_;
  std::vector<int32_t> token_of_slot_;
  std::vector<Batch> batches_;
};

}  // namespace atom
