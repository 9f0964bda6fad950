#include "attention/plan.h"

#include <tuple>

namespace atom {
namespace {

constexpr int64_t kPieceRows = 96;  // query rows that share widened keys
constexpr int64_t kMinKeysPerSplit = 32;
constexpr int64_t kPiecesPerThread = 4;
constexpr int64_t kCostWorthAPiece = 16 * 1024;  // keys times query rows

int64_t checked_group_size(int64_t num_heads, int64_t num_kv_heads) {
  require(num_kv_heads > 0 && num_heads > 0 && num_heads % num_kv_heads == 0, num_heads,
          " query heads do not divide among ", num_kv_heads, " KV heads");
  return num_heads / num_kv_heads;
}

}  // namespace

AttentionPlan::AttentionPlan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window,
                             int64_t num_threads, bool chunked)
    : num_kv_heads(num_kv_heads),
      group_size(checked_group_size(num_heads, num_kv_heads)),
      page_size(page_size),
      window(window),
      num_threads(num_threads),
      chunked(chunked) {
  require(page_size > 0 && window >= 0 && num_threads > 0, "page size, window and threads must be positive");
  require(window || !chunked, "chunks need a length");
}

void AttentionPlan::update(const Tensor& query_starts, const Tensor& context_lens, const Tensor& page_table,
                           const Tensor& new_slots, const Tensor& image_spans) {
  valid_ = false;
  context_lens.expect_integers("context_lens", {kAny});
  const int64_t num_requests = context_lens.shape[0];
  query_starts.expect_integers("query_starts", {num_requests + 1});
  page_table.expect_integers("page_table", {num_requests, kAny});
  new_slots.expect_integers("slots", {kAny});
  const int64_t num_tokens = new_slots.shape[0];

  clear();
  for (int64_t token = 0; token < num_tokens; token++) {
    const int64_t slot = new_slots.integer(token);
    require(slot >= -1, "slot ", slot, " is negative, and only -1 marks padding");
    if (slot >= 0) pages_needed_ = std::max(pages_needed_, slot / page_size + 1);
    slots.push_back(slot);
  }

  read_images(image_spans, num_tokens);

  require(query_starts.integer(0) == 0, "query_starts must begin at 0");
  for (int64_t request = 0; request < num_requests; request++) {
    const int64_t first = query_starts.integer(request);
    const int64_t end = query_starts.integer(request + 1);
    require(first <= end && end <= num_tokens, "query_starts must rise, and stay within the ", num_tokens, " tokens");
    if (end == first) continue;
    const Piece whole = read_request(first, end - first, context_lens.integer(request), page_table, request);
    for (int64_t i = 0; i < whole.num_tokens; i++)
      places.push_back({.page_origin = whole.page_origin, .position = whole.position + i});
    max_context = std::max(max_context, whole.key_end);
    add_request(whole);
  }
  num_real_tokens = query_starts.integer(num_requests);
  split_long_pieces();
  valid_ = true;
}

void AttentionPlan::read_images(const Tensor& image_spans, int64_t num_tokens) {
  image_ends_.assign(num_tokens, 0);
  if (!image_spans) return;
  image_spans.expect_integers("image_spans", {kAny, 2});
  require(takes_images(), "this kind of attention takes no image_spans");
  int64_t last_end = 0;
  for (int64_t image = 0; image < image_spans.shape[0]; image++) {
    const int64_t first = image_spans.integer(image, 0);
    const int64_t end = image_spans.integer(image, 1);
    require(last_end <= first && first < end && end <= num_tokens, "image_spans must rise, and stay within the ",
            num_tokens, " tokens");
    std::fill(image_ends_.begin() + first, image_ends_.begin() + end, end);
    last_end = end;
  }
}

void AttentionPlan::clear() {
  unsplit_.clear();
  pieces.clear();
  merges.clear();
  places.clear();
  pages.clear();
  slots.clear();
  pages_needed_ = 0;
  max_context = 0;
  num_partial_rows = 0;
}

AttentionPlan::Piece AttentionPlan::read_request(int64_t first_token, int64_t num_tokens, int64_t context,
                                                 const Tensor& page_table, int64_t request) {
  require(num_tokens <= context, "request ", request, " has ", num_tokens, " query tokens but a context of ", context);
  require(context <= page_table.shape[1] * page_size, "request ", request, " has a context of ", context,
          " tokens, but its page table holds ", page_table.shape[1] * page_size);

  // Pages behind the window may have been freed, so they are neither checked nor read.
  const int64_t position = context - num_tokens;
  const int64_t first_page = first_key(position) / page_size;
  const int64_t page_origin = int64_t(pages.size()) - first_page;
  for (int64_t i = first_page; i < ceil_div(context, page_size); i++) {
    const int64_t page = page_table.integer(request, i);
    require(page >= 0 && page < INT32_MAX, "request ", request, " reads page ", page);
    pages_needed_ = std::max(pages_needed_, page + 1);
    pages.push_back(page);
  }
  return {.first_token = first_token,
          .num_tokens = num_tokens,
          .position = position,
          .key_begin = first_key(position),
          .key_end = context,
          .page_origin = page_origin};
}

AttentionPlan::Piece AttentionPlan::part_of(const Piece& request, int64_t skipped, int64_t max_tokens) const {
  Piece part = request;
  part.first_token += skipped;
  part.position += skipped;
  part.num_tokens = std::min(max_tokens, request.num_tokens - skipped);
  part.key_begin = first_key(part.position);
  part.key_end = part.position + part.num_tokens;
  part.cost = (part.key_end - part.key_begin) * round_up(part.num_tokens * group_size, kLanes);
  return part;
}

void AttentionPlan::add_request(const Piece& request) {
  const int64_t tokens_per_piece = std::max<int64_t>(1, kPieceRows / group_size);
  for (int64_t done = 0; done < request.num_tokens; done += unsplit_.back().num_tokens) {
    const int64_t first_token = request.first_token + done;
    const int64_t image_end = image_ends_[first_token];
    int64_t most = std::min(tokens_per_piece, request.num_tokens - done);
    if (chunked) most = std::min(most, window - (request.position + done) % window);
    int64_t num_tokens = 1;
    while (num_tokens < most && image_ends_[first_token + num_tokens] == image_end) num_tokens++;

    Piece part = part_of(request, done, num_tokens);
    if (image_end) {
      require(image_end <= request.first_token + request.num_tokens, "an image must lie within one request");
      part.lead = image_end - first_token - 1;
      part.key_end = part.position + part.lead + 1;
    }
    unsplit_.push_back(part);
  }
}

// Flash-decoding: cuts the keys of any piece that is more than its fair part of the step. That also bounds the number
// of partial results.
void AttentionPlan::split_long_pieces() {
  int64_t total_cost = 0;
  for (const Piece& piece : unsplit_) total_cost += piece.cost * num_kv_heads;
  // Smaller pieces even out better, but each has a fixed cost, which a short step cannot afford.
  const int64_t affordable = std::clamp<int64_t>(total_cost / num_threads / kCostWorthAPiece, 1, kPiecesPerThread);
  const int64_t fair_cost = num_threads == 1 ? total_cost : ceil_div(total_cost, affordable * num_threads);

  for (const Piece& piece : unsplit_) {
    const int64_t num_keys = piece.key_end - piece.key_begin;
    const int64_t num_splits = std::min(ceil_div(piece.cost, fair_cost), num_keys / kMinKeysPerSplit);
    if (num_splits <= 1) {
      pieces.push_back(piece);
      continue;
    }
    merges.push_back({.first_token = piece.first_token,
                      .num_tokens = piece.num_tokens,
                      .partial_row = num_partial_rows,
                      .num_splits = num_splits});
    for (int64_t i = 0; i < num_splits; i++) {
      Piece split = piece;
      split.key_begin = piece.key_begin + num_keys * i / num_splits;
      split.key_end = piece.key_begin + num_keys * (i + 1) / num_splits;
      split.partial_row = num_partial_rows;
      split.cost = piece.cost / num_splits;
      num_partial_rows += piece.num_tokens * group_size;
      pieces.push_back(split);
    }
  }
  // Cheap pieces go last, where they even out the threads' finishing times.
  std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) {
    return std::tie(b.cost, a.first_token, a.key_begin) < std::tie(a.cost, b.first_token, b.key_begin);
  });
}

void AttentionPlan::check_fits(int64_t num_tokens, const Tensor& cache) const {
  require(valid_, "no step has been planned");
  require(num_tokens == int64_t(slots.size()), "the step has ", num_tokens, " tokens, but its plan has ", slots.size());
  require(pages_needed_ <= cache.shape[0], "the step uses page ", pages_needed_ - 1, ", but the cache has ",
          cache.shape[0], " pages");
}

}  // namespace atom

AtomObject* atom_attention_plan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window,
                                bool chunked, int64_t num_threads) {
  return atom::create<atom::AttentionPlan>(num_heads, num_kv_heads, page_size, window, num_threads, chunked);
}

bool atom_update_plan(AtomObject* plan, AtomTensor query_starts, AtomTensor context_lens, AtomTensor page_table,
                      AtomTensor slots, AtomTensor image_spans) {
  return atom::succeeds([&] {
    atom::object_as<atom::AttentionPlan>(plan).update(query_starts, context_lens, page_table, slots, image_spans);
  });
}
