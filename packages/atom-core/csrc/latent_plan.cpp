#include "latent_plan.h"

namespace atom {
namespace {

constexpr int64_t kLongestSpan = 2048;  // bounds a thread's memory; each span expands its context again
constexpr int64_t kShortestSpan = 256;
// Expanding reads the weights once per request, where absorbing reads them once per step. That costs about as much as
// this many more keys.
constexpr int64_t kWeightPassKeys = 16;

}  // namespace

LatentPlan::LatentPlan(const LatentShape& shape, int64_t page_size, int64_t longest_dense, int64_t threads)
    : AttentionPlan(shape.heads, 1, page_size, 0, threads), shape(shape), longest_dense(longest_dense) {
  require(shape.rank > 0 && shape.nope > 0 && shape.rope >= 0 && shape.value > 0, "MLA's widths must be positive");
}

void LatentPlan::clear() {
  AttentionPlan::clear();
  absorbed_tokens.clear();
  expanded_spans.clear();
}

void LatentPlan::add_request(const Piece& request) {
  // Multiplications per head. The up-projection is paid per query when absorbed, and per key when expanded.
  const double pairs = request.tokens * (request.position + (request.tokens + 1) / 2.0);
  const double projection = shape.rank * (shape.nope + shape.value);
  const double absorbed = pairs * (2 * shape.rank + shape.rope) + request.tokens * projection;
  const double expanded =
      pairs * (shape.nope + shape.rope + shape.value) + (request.key_end + kWeightPassKeys) * projection;

  if (absorbed <= expanded || (longest_dense && request.key_end > longest_dense)) {
    Piece renumbered = request;
    renumbered.first_token = absorbed_tokens.size();
    for (int64_t i = 0; i < request.tokens; i++) absorbed_tokens.push_back(request.first_token + i);
    if (!longest_dense) AttentionPlan::add_request(renumbered);
    return;
  }
  const int64_t for_threads = std::min(ceil_div(threads, shape.heads), request.tokens / kShortestSpan);
  const int64_t length = ceil_div(request.tokens, std::max(for_threads, ceil_div(request.tokens, kLongestSpan)));
  for (int64_t done = 0; done < request.tokens; done += length)
    expanded_spans.push_back(narrowed(request, done, length));
}

extern "C" Object* atom_latent_plan(int64_t heads, int64_t rank, int64_t nope, int64_t rope, int64_t value,
                                    int64_t page_size, int64_t longest_dense, int64_t threads) {
  return create<LatentPlan>(LatentShape{heads, rank, nope, rope, value}, page_size, longest_dense, threads);
}

}  // namespace atom
