#include "attention_plan.h"

#include <tuple>

namespace atom {
namespace {

constexpr int64_t kPieceRows = 96;  // query rows (tokens times heads of a group) that share widened keys
constexpr int64_t kShortestSplit = 128;
constexpr int64_t kPiecesPerThread = 4;
constexpr int64_t kWorthAPiece = 16 * 1024;  // keys times query rows

int64_t group_size(int64_t query_heads, int64_t kv_heads) {
  require(kv_heads > 0 && query_heads > 0 && query_heads % kv_heads == 0, query_heads,
          " query heads do not divide among ", kv_heads, " KV heads");
  return query_heads / kv_heads;
}

}  // namespace

AttentionPlan::AttentionPlan(int64_t query_heads, int64_t kv_heads, int64_t page_size, int64_t window, int64_t threads)
    : kv_heads(kv_heads),
      group(group_size(query_heads, kv_heads)),
      page_size(page_size),
      window(window),
      threads(threads) {
  require(page_size > 0 && window >= 0 && threads > 0, "page size, window and threads must be positive");
}

void AttentionPlan::update(const Tensor& query_starts, const Tensor& context_lens, const Tensor& page_table,
                           const Tensor& new_slots) {
  valid_ = false;
  context_lens.expect_integers("context_lens", {kAny});
  const int64_t requests = context_lens.shape[0];
  query_starts.expect_integers("query_starts", {requests + 1});
  page_table.expect_integers("page_table", {requests, kAny});
  new_slots.expect_integers("slots", {kAny});

  clear();
  for (int64_t token = 0; token < new_slots.shape[0]; token++) {
    const int64_t slot = new_slots.integer(token);
    require(slot >= -1, "slot ", slot, " is negative, and only -1 marks padding");
    if (slot >= 0) pages_needed_ = std::max(pages_needed_, slot / page_size + 1);
    slots.push_back(slot);
  }

  require(query_starts.integer(0) == 0, "query_starts must begin at 0");
  for (int64_t request = 0; request < requests; request++) {
    const int64_t first = query_starts.integer(request), end = query_starts.integer(request + 1);
    require(first <= end && end <= new_slots.shape[0], "query_starts must rise, and stay within the ",
            new_slots.shape[0], " tokens");
    if (end == first) continue;
    const Piece whole = read_request(first, end - first, context_lens.integer(request), page_table, request);
    for (int64_t i = 0; i < whole.tokens; i++) places.push_back({whole.page_origin, whole.position + i});
    longest = std::max(longest, whole.key_end);
    add_request(whole);
  }
  real_tokens = query_starts.integer(requests);
  split_long_pieces();
  valid_ = true;
}

void AttentionPlan::clear() {
  unsplit_.clear(), pieces.clear(), merges.clear(), places.clear(), pages.clear(), slots.clear();
  pages_needed_ = longest = partial_rows = 0;
}

AttentionPlan::Piece AttentionPlan::read_request(int64_t first_token, int64_t tokens, int64_t context,
                                                 const Tensor& page_table, int64_t request) {
  require(tokens <= context, "request ", request, " has ", tokens, " query tokens but a context of ", context);
  require(context <= page_table.shape[1] * page_size, "request ", request, " has a context of ", context,
          " tokens, but its page table holds ", page_table.shape[1] * page_size);

  // Pages behind the window may have been freed, so they are neither checked nor read.
  const int64_t first_page = first_key(context - tokens) / page_size, origin = int64_t(pages.size()) - first_page;
  for (int64_t i = first_page; i < ceil_div(context, page_size); i++) {
    const int64_t page = page_table.integer(request, i);
    require(page >= 0 && page < INT32_MAX, "request ", request, " reads page ", page);
    pages_needed_ = std::max(pages_needed_, page + 1);
    pages.push_back(page);
  }
  return {first_token, tokens, context - tokens, first_key(context - tokens), context, origin, kWhole, 0};
}

AttentionPlan::Piece AttentionPlan::narrowed(const Piece& request, int64_t skipped, int64_t tokens) const {
  const int64_t count = std::min(tokens, request.tokens - skipped), position = request.position + skipped;
  const int64_t begin = first_key(position), end = position + count;
  return {request.first_token + skipped,
          count,
          position,
          begin,
          end,
          request.page_origin,
          kWhole,
          (end - begin) * round_up(count * group, kLanes)};
}

void AttentionPlan::add_request(const Piece& request) {
  const int64_t per_piece = std::max<int64_t>(1, kPieceRows / group);
  for (int64_t done = 0; done < request.tokens; done += per_piece)
    unsplit_.push_back(narrowed(request, done, per_piece));
}

// Cuts any piece that is more than its fair part of the step, which also bounds the number of partial results.
void AttentionPlan::split_long_pieces() {
  int64_t total = 0;
  for (const Piece& piece : unsplit_) total += piece.cost * kv_heads;
  // Smaller pieces even out better, but each has a fixed cost, which a short step cannot afford.
  const int64_t per_thread =
      threads == 1 ? 1 : std::clamp<int64_t>(total / threads / kWorthAPiece, 1, kPiecesPerThread);
  const int64_t fair = ceil_div(total, per_thread * threads);

  for (const Piece& piece : unsplit_) {
    const int64_t keys = piece.key_end - piece.key_begin;
    const int64_t count = std::min(ceil_div(piece.cost, fair), keys / kShortestSplit);
    if (count <= 1) {
      pieces.push_back(piece);
      continue;
    }
    merges.push_back({piece.first_token, piece.tokens, partial_rows, count});
    for (int64_t i = 0; i < count; i++) {
      Piece part = piece;
      part.key_begin = piece.key_begin + keys * i / count;
      part.key_end = piece.key_begin + keys * (i + 1) / count;
      part.partial_row = partial_rows;
      part.cost = piece.cost / count;
      partial_rows += piece.tokens * group;
      pieces.push_back(part);
    }
  }
  // Cheap pieces go last, where they even out the threads' finishing times.
  std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) {
    return std::tie(b.cost, a.first_token, a.key_begin) < std::tie(a.cost, b.first_token, b.key_begin);
  });
}

void AttentionPlan::check_fits(int64_t tokens, const Tensor& cache) const {
  require(valid_, "no step has been planned");
  require(tokens == int64_t(slots.size()), "the step has ", tokens, " tokens, but its plan has ", slots.size());
  require(pages_needed_ <= cache.shape[0], "the step uses page ", pages_needed_ - 1, ", but the cache has ",
          cache.shape[0], " pages");
}

extern "C" Object* atom_attention_plan(int64_t query_heads, int64_t kv_heads, int64_t page_size, int64_t window,
                                       int64_t threads) {
  return create<AttentionPlan>(query_heads, kv_heads, page_size, window, threads);
}

extern "C" Object* atom_update_plan(AttentionPlan* plan, const Tensor& query_starts, const Tensor& context_lens,
                                    const Tensor& page_table, const Tensor& slots) {
  return guarded([&] {
    plan->update(query_starts, context_lens, page_table, slots);
    return plan;
  });
}

}  // namespace atom
