#include "attention/latent_plan.h"

namespace atom {
namespace {

constexpr int64_t kMaxExpandedTokens = 2048;  // bounds a thread's memory; each run expands its context again
constexpr int64_t kMinExpandedTokens = 256;

}  // namespace

LatentPlan::LatentPlan(const AtomLatentShape& shape, int64_t page_size, int64_t index_topk, int64_t num_threads,
                       bool rounds_activations)
    : AttentionPlan(shape.num_heads, /*num_kv_heads=*/1, page_size, /*window=*/0, num_threads, rounds_activations),
      shape(shape),
      index_topk(index_topk) {
  require(shape.kv_lora_rank > 0 && shape.qk_nope_head_dim > 0 && shape.qk_rope_head_dim >= 0 && shape.v_head_dim > 0,
          "MLA's widths must be positive");
}

void LatentPlan::clear() {
  AttentionPlan::clear();
  absorbed_tokens.clear();
  expanded_runs.clear();
}

void LatentPlan::add_request(const Run& request, int64_t num_prompt_tokens) {
  // A token that reads only its chosen rows is absorbed too.
  const int64_t num_dense = index_topk ? std::max<int64_t>(0, index_topk - request.position) : request.num_tokens;
  const int64_t num_expanded = std::min(num_prompt_tokens, num_dense);
  if (num_expanded > 0) expand(request.after(0, num_expanded));
  if (num_expanded < request.num_tokens) absorb(request.after(num_expanded, request.num_tokens));
}

void LatentPlan::absorb(const Run& run) {
  Run renumbered = run;
  renumbered.first_token = absorbed_tokens.size();
  for (int64_t i = 0; i < run.num_tokens; i++) absorbed_tokens.push_back(run.first_token + i);
  if (!index_topk) AttentionPlan::add_request(renumbered, /*num_prompt_tokens=*/0);
}

void LatentPlan::expand(const Run& run) {
  const int64_t for_threads = std::min(ceil_div(num_threads, shape.num_heads), run.num_tokens / kMinExpandedTokens);
  const int64_t num_runs = std::max(for_threads, ceil_div(run.num_tokens, kMaxExpandedTokens));
  const int64_t tokens_per_run = ceil_div(run.num_tokens, num_runs);
  for (int64_t done = 0; done < run.num_tokens; done += tokens_per_run)
    expanded_runs.push_back(run.after(done, tokens_per_run));
}

}  // namespace atom

AtomObject* atom_latent_plan(AtomLatentShape shape, int64_t page_size, int64_t index_topk, int64_t num_threads,
                             bool rounds_activations) {
  return atom::create<atom::LatentPlan>(shape, page_size, index_topk, num_threads, rounds_activations);
}
