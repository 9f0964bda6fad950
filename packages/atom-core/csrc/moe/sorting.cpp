#include "moe/sorting.h"

#include <algorithm>
#include <numeric>

#include "vectors/tiles.h"

namespace atom {

constexpr int64_t kMaxBatchTokens = 256;

// A counting sort.
SortedPairs::SortedPairs(const ExpertTable& table, const Tensor& topk_ids, int64_t first_token, int64_t num_tokens)
    : top_k_(topk_ids.width()), slot_of_pair_(num_tokens * top_k_, kNoSlot) {
  auto for_each_local_pair = [&](auto body) {
    for (int64_t token = 0; token < num_tokens; token++)
      for (int64_t choice = 0; choice < top_k_; choice++) {
        const int64_t expert = table.local_index[topk_ids.integer(first_token + token, choice)];
        if (expert != ExpertTable::kNotLocal) body(token, choice, expert);
      }
  };
  const int64_t num_experts = table.experts.size();
  std::vector<int64_t> starts(num_experts + 1);
  for_each_local_pair([&](int64_t, int64_t, int64_t expert) { starts[expert + 1]++; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  token_of_slot_.resize(starts.back());
  std::vector<int64_t> next_slots = starts;
  for_each_local_pair([&](int64_t token, int64_t choice, int64_t expert) {
    const int64_t slot = next_slots[expert]++;
    slot_of_pair_[token * top_k_ + choice] = slot;
    token_of_slot_[slot] = token;
  });

  for (int64_t expert = 0; expert < num_experts; expert++) {
    const int64_t end = starts[expert + 1];
    if (end == starts[expert]) continue;
    const int64_t batch_size = round_up(even_part(end - starts[expert], kMaxBatchTokens), kPanel);
    for (int64_t slot = starts[expert]; slot < end; slot += batch_size)
      batches_.push_back({.expert = table.experts[expert],
                          .first_slot = slot,
                          .tokens = std::span(token_of_slot_).subspan(slot, std::min(batch_size, end - slot))});
  }
}

}  // namespace atom
