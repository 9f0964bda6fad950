// An attention plan that also decides, token by token, which form of MLA to take.
//
// The expanded form costs less for a prompt, and the absorbed one for a few tokens. They round differently, so the
// choice follows what a token is, and never the size of its step.
#pragma once

#include "attention/plan.h"

namespace atom {

class LatentPlan final : public AttentionPlan {
 public:
  LatentPlan(const AtomLatentShape& shape, int64_t page_size, int64_t index_topk, int64_t num_threads,
             bool rounds_activations);

  const AtomLatentShape shape;
  const int64_t index_topk;  // past this context a token reads only the rows chosen for it (0: no limit)
  // The absorbed form attends in the latent space. Its pieces number their tokens by their place in this list.
  std::vector<int64_t> absorbed_tokens;
  // The expanded form makes each head's keys and values first. Each head does every run.
  std::vector<Run> expanded_runs;

 private:
  bool takes_images() const override { return false; }
  void clear() override;
  void add_request(const Run& request, int64_t num_prompt_tokens) override;
  void absorb(const Run& run);
  void expand(const Run& run);
};

}  // namespace atom
