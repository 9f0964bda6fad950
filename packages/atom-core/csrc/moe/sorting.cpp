#include "moe/sorting.h"

#include <algorithm>
#include <utility>

#include "vectors/tiles.h"

namespace atom {

constexpr int64_t kMaxBatchTokens = 256;

// A counting sort.
SortedPairs::SortedPairs(const ExpertTable& table, const Tensor& topk_ids, Scratch& scratch)
    : top_k_(topk_ids.width()),
      slot_of_pair_(scratch.take<int32_t>(topk_ids.shape[0] * top_k_)),
      token_of_slot_(scratch.take<int32_t>(topk_ids.shape[0] * top_k_)) {
  const int64_t num_tokens = topk_ids.shape[0];
  auto for_each_local_pair = [&](auto body) {
    for (int64_t token = 0; token < num_tokens; token++)
      for (int64_t choice = 0; choice < top_k_; choice++) {
        const int64_t expert = table.local_index[topk_ids.integer(token, choice)];
        if (expert != ExpertTable::kNotLocal) body(token, choice, expert);
      }
  };
  const int64_t num_experts = table.experts.size();
  Scratch counting;
  int32_t* next_slots = counting.take<int32_t>(num_experts);
  std::fill_n(next_slots, num_experts, 0);
  for_each_local_pair([&](int64_t, int64_t, int64_t expert) { next_slots[expert]++; });

  batches_.reserve(std::min(num_experts, num_tokens * top_k_));
  for (int64_t expert = 0; expert < num_experts; expert++) {
    const int64_t count = std::exchange(next_slots[expert], num_slots_);
    if (count == 0) continue;
    const int64_t end = num_slots_ + count;
    const int64_t batch_size = round_up(even_part(count, kMaxBatchTokens), kPanel);
    for (int64_t slot = num_slots_; slot < end; slot += batch_size)
      batches_.push_back({.expert = table.experts[expert],
                          .first_slot = slot,
                          .tokens = std::span(token_of_slot_ + slot, std::min(batch_size, end - slot))});
    num_slots_ = end;
  }

  std::fill_n(slot_of_pair_, num_tokens * top_k_, kNoSlot);
  for_each_local_pair([&](int64_t token, int64_t choice, int64_t expert) {
    const int64_t slot = next_slots[expert]++;
    slot_of_pair_[token * top_k_ + choice] = slot;
    token_of_slot_[slot] = token;
  });
}

}  // namespace atom
