#include "attention/plan.h"

#include <tuple>

namespace atom {
namespace {

constexpr int64_t kPieceRows = 192;       // query rows that share packed keys
constexpr int64_t kMaxSharingTokens = 8;  // of a request: a decode and its drafts
constexpr int64_t kMinSharedBlocks = 2;
constexpr int64_t kPiecesPerThread = 4;
constexpr int64_t kCostOfReadingAKey = 12;       // against multiplying it by one row
constexpr int64_t kCostWorthAPiece = 16 * 1024;  // in those multiplications

int64_t checked_group_size(int64_t num_heads, int64_t num_kv_heads) {
  require(num_kv_heads > 0 && num_heads > 0 && num_heads % num_kv_heads == 0, num_heads,
          " query heads do not divide among ", num_kv_heads, " KV heads");
  return num_heads / num_kv_heads;
}

}  // namespace

AttentionPlan::AttentionPlan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window,
                             int64_t num_threads, bool rounds_activations, bool chunked)
    : num_kv_heads(num_kv_heads),
      group_size(checked_group_size(num_heads, num_kv_heads)),
      page_size(page_size),
      window(window),
      num_threads(num_threads),
      rounds_activations(rounds_activations),
      chunked(chunked) {
  require(page_size > 0 && window >= 0 && num_threads > 0, "page size, window and threads must be positive");
  require(window || !chunked, "chunks need a length");
}

void AttentionPlan::update(const Tensor& query_starts, const Tensor& context_lens, const Tensor& page_table,
                           const Tensor& new_slots, const Tensor& image_spans, const Tensor& prompt_lens) {
  valid_ = false;
  context_lens.expect_integers("context_lens", {kAny});
  const int64_t num_requests = context_lens.shape[0];
  query_starts.expect_integers("query_starts", {num_requests + 1});
  page_table.expect_integers("page_table", {num_requests, kAny});
  new_slots.expect_integers("slots", {kAny});
  if (prompt_lens) prompt_lens.expect_integers("prompt_lens", {num_requests});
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
    const int64_t context = context_lens.integer(request);
    const Run run = read_request(first, end - first, context, page_table, request);
    for (int64_t i = 0; i < run.num_tokens; i++)
      places.push_back({.page_origin = run.page_origin, .position = run.position + i});
    max_context = std::max(max_context, context);
    const int64_t prompt_len = prompt_lens ? prompt_lens.integer(request) : run.num_tokens > 1 ? context : 0;
    add_request(run, std::clamp(prompt_len, run.position, context) - run.position);
  }
  num_real_tokens = query_starts.integer(num_requests);
  add_short_requests();
  cut_tasks();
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
  short_requests_.clear();
  tasks_.clear();
  queries.clear();
  pieces.clear();
  split_queries.clear();
  partial_blocks.clear();
  places.clear();
  pages.clear();
  slots.clear();
  pages_needed_ = 0;
  max_context = 0;
}

AttentionPlan::Run AttentionPlan::read_request(int64_t first_token, int64_t num_tokens, int64_t context,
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
  return {.first_token = first_token, .num_tokens = num_tokens, .position = position, .page_origin = page_origin};
}

void AttentionPlan::add_request(const Run& request, int64_t) {
  const int64_t last_token = request.first_token + request.num_tokens - 1;
  require(image_ends_[last_token] <= last_token + 1, "an image must lie within one request");
  if (!window && request.num_tokens <= kMaxSharingTokens) return short_requests_.push_back(request);
  const int64_t tokens_per_piece = even_part(request.num_tokens, std::max<int64_t>(1, kPieceRows / group_size));
  for (int64_t done = 0; done < request.num_tokens; done += tokens_per_piece)
    tasks_.push_back(add_queries(request.after(done, tokens_per_piece)));
}

// A token of an image also sees the rest of it.
AttentionPlan::Task AttentionPlan::add_queries(const Run& run) {
  const int64_t first_query = queries.size();
  for (int64_t i = 0; i < run.num_tokens; i++) {
    const int64_t token = run.first_token + i;
    const int64_t position = run.position + i;
    const int64_t end = position + std::max<int64_t>(1, image_ends_[token] - token);
    queries.push_back({.token = token, .seen = {.begin = first_key(position), .end = end}});
  }
  return {.first_query = first_query,
          .num_queries = run.num_tokens,
          .keys = {.begin = queries[first_query].seen.begin, .end = queries.back().seen.end},
          .page_origin = run.page_origin};
}

// In the order of their pages, requests with a common prefix are neighbours.
void AttentionPlan::add_short_requests() {
  const auto pages_of = [&](const Run& run) {
    return std::span(pages).subspan(run.page_origin, run.position / page_size + 1);
  };
  std::ranges::sort(short_requests_, std::ranges::lexicographical_compare, pages_of);
  std::vector<Task> requests;
  for (const Run& request : short_requests_) requests.push_back(add_queries(request));
  share_keys(requests, /*first_block=*/0);
}

// The whole blocks that two requests have in the same pages. Each keeps at least one key for itself.
int64_t AttentionPlan::common_blocks(const Task& a, const Task& b) const {
  const int64_t most_keys = std::min(a.keys.end, b.keys.end) - 1;
  const auto own = std::span(pages).subspan(a.page_origin, ceil_div(most_keys, page_size));
  const int64_t common_pages = std::mismatch(own.begin(), own.end(), &pages[b.page_origin]).first - own.begin();
  return std::min(most_keys, common_pages * page_size) / kBlockKeys;
}

// Adds the tasks of some requests from `first_block` on, so that common keys are read once.
void AttentionPlan::share_keys(std::span<const Task> requests, int64_t first_block) {
  while (!requests.empty()) {
    size_t count = 1;
    int64_t end_block = INT64_MAX;
    for (; count < requests.size(); count++) {
      const int64_t common = common_blocks(requests[count - 1], requests[count]);
      if (common < first_block + kMinSharedBlocks) break;
      end_block = std::min(end_block, common);
    }
    Task task = requests[0];
    task.keys.begin = first_block * kBlockKeys;
    if (count > 1) {
      task.num_queries = requests[count - 1].first_query + requests[count - 1].num_queries - task.first_query;
      task.keys.end = end_block * kBlockKeys;
      task.ends_context = false;
    }
    tasks_.push_back(task);
    if (count > 1) share_keys(requests.first(count), end_block);
    requests = requests.subspan(count);
  }
}

int64_t AttentionPlan::cost_of(int64_t num_queries, KeyRange keys) const {
  return (keys.end - keys.begin) * (num_queries * group_size + kCostOfReadingAKey);
}

// Cuts the keys of any task that is more than its fair part of the step. That also bounds the number of partial
// results.
void AttentionPlan::cut_tasks() {
  int64_t total_cost = 0;
  for (const Task& task : tasks_) total_cost += cost_of(task.num_queries, task.keys) * num_kv_heads;
  // Smaller pieces even out better, but each has a fixed cost, which a short step cannot afford.
  const int64_t affordable = std::clamp<int64_t>(total_cost / num_threads / kCostWorthAPiece, 1, kPiecesPerThread);
  const int64_t fair_cost = num_threads == 1 ? total_cost : ceil_div(total_cost, affordable * num_threads);

  for (const Task& task : tasks_) {
    const bool is_whole = task.ends_context && task.keys.begin == queries[task.first_query].seen.begin;
    const bool has_one_block = task.keys.first_block() + 1 == task.keys.end_block();
    if (is_whole && (has_one_block || cost_of(task.num_queries, task.keys) <= fair_cost)) {
      pieces.push_back({.first_query = task.first_query,
                        .num_queries = task.num_queries,
                        .keys = task.keys,
                        .page_origin = task.page_origin});
      continue;
    }
    const uint64_t fair_blocks = fair_cost / cost_of(task.num_queries, {.begin = 0, .end = kBlockKeys});
    cut(task, std::bit_floor(std::max<uint64_t>(1, fair_blocks)));
  }
  number_partials();
  // Cheap pieces go last, where they even out the threads' finishing times.
  std::ranges::sort(pieces, {}, [&](const Piece& piece) {
    return std::tuple(-cost_of(piece.num_queries, piece.keys), piece.first_query, piece.keys.begin);
  });
}

// Into nodes of PairwiseOrder: a power of two of blocks, from a multiple of that. The last of a context may be cut
// short.
void AttentionPlan::cut(const Task& task, int64_t max_blocks) {
  const auto own_queries = std::span(queries).subspan(task.first_query, task.num_queries);
  for (int64_t block = task.keys.first_block(), size; block < task.keys.end_block(); block += size) {
    size = max_blocks;
    while (block % size || (!task.ends_context && block + size > task.keys.end_block())) size /= 2;
    pieces.push_back({.first_query = task.first_query,
                      .num_queries = task.num_queries,
                      .keys = {.begin = std::max(task.keys.begin, block * kBlockKeys),
                               .end = std::min(task.keys.end, (block + size) * kBlockKeys)},
                      .page_origin = task.page_origin,
                      .partial = own_queries[0].num_partials});
    for (Query& query : own_queries) query.num_partials++;
  }
}

void AttentionPlan::number_partials() {
  int64_t num_partials = 0;
  for (size_t index = 0; index < queries.size(); index++) {
    if (queries[index].num_partials == 0) continue;
    split_queries.push_back(index);
    queries[index].first_partial = num_partials;
    num_partials += queries[index].num_partials;
  }
  partial_blocks.resize(num_partials);
  for (const Piece& piece : pieces)
    if (piece.partial != kNotSplit)
      for (const Query& query : std::span(queries).subspan(piece.first_query, piece.num_queries))
        partial_blocks[query.first_partial + piece.partial] = piece.keys.first_block();
}

int64_t AttentionPlan::heads_per_item() const {
  const int64_t threads_per_piece = num_threads / std::max<int64_t>(1, pieces.size() * num_kv_heads);
  return ceil_div(group_size, std::max<int64_t>(1, threads_per_piece));
}

void AttentionPlan::check_fits(int64_t num_tokens, const Tensor& cache) const {
  require(valid_, "no step has been planned");
  require(num_tokens == int64_t(slots.size()), "the step has ", num_tokens, " tokens, but its plan has ", slots.size());
  require(pages_needed_ <= cache.shape[0], "the step uses page ", pages_needed_ - 1, ", but the cache has ",
          cache.shape[0], " pages");
}

}  // namespace atom

AtomObject* atom_attention_plan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window,
                                bool chunked, int64_t num_threads, bool rounds_activations) {
  return atom::create<atom::AttentionPlan>(num_heads, num_kv_heads, page_size, window, num_threads, rounds_activations,
                                           chunked);
}

bool atom_update_plan(AtomObject* plan, AtomTensor query_starts, AtomTensor context_lens, AtomTensor page_table,
                      AtomTensor slots, AtomTensor image_spans, AtomTensor prompt_lens) {
  return atom::succeeds([&] {
    atom::object_as<atom::AttentionPlan>(plan).update(query_starts, context_lens, page_table, slots, image_spans,
                                                      prompt_lens);
  });
}
