// An attention plan that also decides, request by request, which form of MLA costs less.
#pragma once

#include "attention/plan.h"

namespace atom {

class LatentPlan final : public AttentionPlan {
 public:
  LatentPlan(const AtomLatentShape& shape, int64_t page_size, int64_t index_topk, int64_t num_threads);

  const AtomLatentShape shape;
  const int64_t index_topk;  // past this context a token reads only the rows chosen for it (0: no limit)
  // The absorbed form attends in the latent space. Its pieces number their tokens by their place in this list.
  std::vector<int64_t> absorbed_tokens;
  // The expanded form makes each head's keys and values first. Each head does every piece.
  std::vector<Piece> expanded_pieces;

 private:
  bool takes_images() const override { return false; }
  void clear() override;
  void add_request(const Piece& request) override;
  bool absorbing_is_cheaper(const Piece& request) const;
};

}  // namespace atom
