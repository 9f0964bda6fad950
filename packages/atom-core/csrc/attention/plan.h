// How one step's attention is divided among threads. Made once a step and shared by the layers of a cache group.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/tensor.h"

namespace atom {

// A query row is one head of one token. The `group_size` heads that share a KV head are computed together.
class AttentionPlan : public AtomObject {
 public:
  static constexpr int64_t kNotSplit = -1;

  // Consecutive query tokens of one request against a range of its keys. Each KV head does every piece.
  struct Piece {
    int64_t first_token, num_tokens;  // in the flat batch
    int64_t position;                 // of the first token, in its request
    int64_t key_begin, key_end;
    int64_t page_origin;              // pages[page_origin + key / page_size] holds a key
    int64_t partial_row = kNotSplit;  // where the result waits for the rest of its context
    int64_t cost = 0;
    int64_t lead = 0;  // a token also sees this many after itself, up to key_end
  };

  // Query tokens whose context was split, and the consecutive partial results that make it up.
  struct Merge {
    int64_t first_token, num_tokens;
    int64_t partial_row, num_splits;
  };

  struct TokenPlace {
    int64_t page_origin, position;
  };

  // A `chunked` window does not slide, but starts at each multiple of its length.
  AttentionPlan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window, int64_t num_threads,
                bool chunked = false);

  void update(const Tensor& query_starts, const Tensor& context_lens, const Tensor& page_table, const Tensor& slots,
              const Tensor& image_spans);

  // Raises unless the planned step has this many tokens and stays inside the cache.
  void check_fits(int64_t num_tokens, const Tensor& cache) const;

  int64_t first_key(int64_t position) const {
    if (!window) return 0;
    return chunked ? position / window * window : std::max<int64_t>(0, position - window + 1);
  }

  // Calls body(i, page, offset) for `count` keys of a piece's request, from `first` on.
  template <class Body>
  ATOM_INLINE void for_each_key(const Piece& piece, int64_t first, int64_t count, Body&& body) const {
    const int64_t size = page_size;
    int64_t index = piece.page_origin + first / size;
    int64_t offset = first % size;
    for (int64_t i = 0; i < count; index++) {
      const int64_t page = pages[index];
      for (; offset < size && i < count; offset++) body(i++, page, offset);
      offset = 0;
    }
  }

  const int64_t num_kv_heads, group_size, page_size, window, num_threads;
  const bool chunked;
  std::vector<Piece> pieces;
  std::vector<Merge> merges;
  std::vector<TokenPlace> places;  // of each real token
  std::vector<int64_t> pages;      // the requests' page tables, end to end
  std::vector<int64_t> slots;
  int64_t max_context = 0;
  int64_t num_real_tokens = 0;   // the rest is padding
  int64_t num_partial_rows = 0;  // for each KV head

 protected:
  virtual bool takes_images() const { return !chunked; }
  virtual void clear();
  virtual void add_request(const Piece& request);

  // At most `max_tokens` of a request's queries, after the first `skipped`, with the keys that they see.
  Piece part_of(const Piece& request, int64_t skipped, int64_t max_tokens) const;

 private:
  Piece read_request(int64_t first_token, int64_t num_tokens, int64_t context, const Tensor& page_table,
                     int64_t request);
  void read_images(const Tensor& image_spans, int64_t num_tokens);
  void split_long_pieces();

  // For each token, where in the step its image ends, or 0 for text.
  std::vector<int64_t> image_ends_;
  std::vector<Piece> unsplit_;
  int64_t pages_needed_ = 0;
  bool valid_ = false;
};

}  // namespace atom
