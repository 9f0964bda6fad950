#include "attention/latent_plan.h"

namespace atom {
namespace {

constexpr int64_t kMaxExpandedTokens = 2048;  // bounds a thread's memory; each piece expands its context again
constexpr int64_t kMinExpandedTokens = 256;
// Expanding reads the weights once per request, where absorbing reads them once per step. That costs about as much as
// this many more keys.
constexpr int64_t kWeightPassKeys = 16;

}  // namespace

LatentPlan::LatentPlan(const AtomLatentShape& shape, int64_t page_size, int64_t index_topk, int64_t num_threads)
    : AttentionPlan(shape.num_heads, /*num_kv_heads=*/1, page_size, /*window=*/0, num_threads),
      shape(shape),
      index_topk(index_topk) {
  require(shape.kv_lora_rank > 0 && shape.qk_nope_head_dim > 0 && shape.qk_rope_head_dim >= 0 && shape.v_head_dim > 0,
          "MLA's widths must be positive");
}

void LatentPlan::clear() {
  AttentionPlan::clear();
  absorbed_tokens.clear();
  expanded_pieces.clear();
}

// Counts one head's multiplications. kv_b_proj is paid for each query when absorbed, and for each key when expanded.
bool LatentPlan::absorbing_is_cheaper(const Piece& request) const {
  const double pairs = request.num_tokens * (request.position + (request.num_tokens + 1) / 2.0);
  const double projection = shape.kv_lora_rank * (shape.qk_nope_head_dim + shape.v_head_dim);
  const double absorbed = pairs * (2 * shape.kv_lora_rank + shape.qk_rope_head_dim) + request.num_tokens * projection;
  const double expanded = pairs * (shape.qk_nope_head_dim + shape.qk_rope_head_dim + shape.v_head_dim) +
                          (request.key_end + kWeightPassKeys) * projection;
  return absorbed <= expanded;
}

void LatentPlan::add_request(const Piece& request) {
  const bool reads_only_topk = index_topk && request.key_end > index_topk;
  if (reads_only_topk || absorbing_is_cheaper(request)) {
    Piece renumbered = request;
    renumbered.first_token = absorbed_tokens.size();
    for (int64_t i = 0; i < request.num_tokens; i++) absorbed_tokens.push_back(request.first_token + i);
    if (!index_topk) AttentionPlan::add_request(renumbered);
    return;
  }
  const int64_t for_threads = std::min(ceil_div(num_threads, shape.num_heads), request.num_tokens / kMinExpandedTokens);
  const int64_t num_pieces = std::max(for_threads, ceil_div(request.num_tokens, kMaxExpandedTokens));
  const int64_t tokens_per_piece = ceil_div(request.num_tokens, num_pieces);
  for (int64_t done = 0; done < request.num_tokens; done += tokens_per_piece)
    expanded_pieces.push_back(part_of(request, done, tokens_per_piece));
}

}  // namespace atom

AtomObject* atom_latent_plan(AtomLatentShape shape, int64_t page_size, int64_t index_topk, int64_t num_threads) {
  return atom::create<atom::LatentPlan>(shape, page_size, index_topk, num_threads);
}
