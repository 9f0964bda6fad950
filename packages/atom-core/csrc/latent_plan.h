// An attention plan that also decides, request by request, which form of MLA costs less.
#pragma once

#include "attention_plan.h"

namespace atom {

// Per head, a key is `nope` channels made from the latent and `rope` cached as they are. A value is `value` channels.
struct LatentShape {
  int64_t heads, rank, nope, rope, value;
};

class LatentPlan final : public AttentionPlan {
 public:
  LatentPlan(const LatentShape& shape, int64_t page_size, int64_t longest_dense, int64_t threads);

  const LatentShape shape;
  const int64_t longest_dense;  // past this context a token reads only the rows selected for it (0: no limit)
  // The absorbed form attends in the latent space. Its pieces number their tokens by their place in this list.
  std::vector<int64_t> absorbed_tokens;
  // The expanded form makes each head's keys and values first. Each head does every span.
  std::vector<Piece> expanded_spans;

 private:
  void clear() override;
  void add_request(const Piece& request) override;
};

}  // namespace atom
