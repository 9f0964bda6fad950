// How one step's attention is divided among threads. Made once a step and shared by the layers of a cache group.
#pragma once

#include <span>
#include <vector>

#include "attention/softmax.h"

namespace atom {

// A query row is one head of one token. The `group_size` heads that share a KV head are computed together.
class AttentionPlan : public AtomObject {
 public:
  static constexpr int64_t kNotSplit = -1;

  // Consecutive tokens of one request.
  struct Run {
    int64_t first_token, num_tokens;  // in the flat batch
    int64_t position;                 // of the first token, in its request
    int64_t page_origin;              // pages[page_origin + key / page_size] holds a key

    Run after(int64_t skipped, int64_t max_tokens) const {
      return {first_token + skipped, std::min(max_tokens, num_tokens - skipped), position + skipped, page_origin};
    }
  };

  // A token, and the keys that it sees. If several pieces have some of those, each leaves it a partial result.
  struct Query {
    int64_t token;
    KeyRange seen;
    int64_t first_partial = 0, num_partials = 0;
  };

  // Consecutive queries against some keys: all that they see, or one node of PairwiseOrder. Each KV head does every
  // piece.
  struct Piece {
    int64_t first_query, num_queries;
    KeyRange keys;
    int64_t page_origin;
    int64_t partial = kNotSplit;  // which of each query's it makes
    int64_t first_slot = 0;       // how far into its page key 0 lies
  };

  struct TokenPlace {
    int64_t page_origin, position;
  };

  // A `chunked` window does not slide, but starts at each multiple of its length.
  AttentionPlan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window, int64_t num_threads,
                bool rounds_activations, bool chunked = false);

  // Without `prompt_lens`, a request's only token counts as generated, and several count as a prompt.
  void update(const Tensor& query_starts, const Tensor& context_lens, const Tensor& page_table, const Tensor& slots,
              const Tensor& image_spans, const Tensor& prompt_lens);

  // Raises unless the planned step has this many tokens and stays inside the cache.
  void check_fits(int64_t num_tokens, const Tensor& cache) const;

  // As Softmax takes it, in a model of this dtype.
  bool may_round(DType dtype) const { return rounds_activations && dtype == ATOM_BFLOAT16; }

  int64_t first_key(int64_t position) const {
    if (!window) return 0;
    return chunked ? position / window * window : std::max<int64_t>(0, position - window + 1);
  }

  // For `count` keys of a request, from `first` on, calls body(keys before, page, offset, keys in it) for each page.
  template <class Body>
  ATOM_INLINE void for_each_page(int64_t page_origin, int64_t first, int64_t count, Body&& body) const {
    const int64_t size = page_size;
    const int64_t* page = &pages[page_origin + first / size];
    for (int64_t done = 0, offset = first % size; done < count; done += size - offset, offset = 0)
      body(done, *page++, offset, std::min(size - offset, count - done));
  }

  // The same with body(i, page, offset) for each key.
  template <class Body>
  ATOM_INLINE void for_each_key(int64_t page_origin, int64_t first, int64_t count, Body&& body) const {
    for_each_page(page_origin, first, count, [&](int64_t done, int64_t page, int64_t offset, int64_t in_page) {
      for (int64_t i = 0; i < in_page; i++) body(done + i, page, offset + i);
    });
  }

  // Threads that outnumber the pieces also divide the heads of a group, which changes no result.
  int64_t heads_per_item() const;

  const int64_t num_kv_heads, group_size, page_size, window, num_threads;
  const bool rounds_activations, chunked;
  std::vector<Query> queries;
  std::vector<Piece> pieces;
  std::vector<int64_t> split_queries;   // those that have partial results
  std::vector<int64_t> partial_blocks;  // where the keys of each partial result start
  std::vector<TokenPlace> places;       // of each real token
  std::vector<int64_t> pages;           // the requests' page tables, end to end
  std::vector<int64_t> slots;
  int64_t max_context = 0;
  int64_t num_real_tokens = 0;  // the rest is padding

 protected:
  virtual bool takes_images() const { return !chunked; }
  virtual void clear();
  // The first `num_prompt_tokens` of the run are its request's prompt, and the others were generated.
  virtual void add_request(const Run& request, int64_t num_prompt_tokens);

 private:
  // Consecutive queries against a range of keys, before that is cut into pieces.
  struct Task {
    int64_t first_query, num_queries;
    KeyRange keys;
    int64_t page_origin;
    bool ends_context = true;
  };

  Run read_request(int64_t first_token, int64_t num_tokens, int64_t context, const Tensor& page_table, int64_t request);
  void read_images(const Tensor& image_spans, int64_t num_tokens);
  Task add_queries(const Run& run);
  void add_short_requests();
  int64_t common_blocks(const Task& a, const Task& b) const;
  void share_keys(std::span<const Task> requests, int64_t first_block);
  int64_t cost_of(int64_t num_queries, KeyRange keys) const;
  void cut_tasks();
  void cut(const Task& task, int64_t max_blocks);
  void number_partials();

  // For each token, where in the step its image ends, or 0 for text.
  std::vector<int64_t> image_ends_;
  std::vector<Run> short_requests_;  // which may share keys with others
  std::vector<Task> tasks_;
  int64_t pages_needed_ = 0;
  bool valid_ = false;
};

}  // namespace atom
