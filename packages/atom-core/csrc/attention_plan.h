// How one step's attention is divided among threads. Made once a step and shared by the layers of a cache group.
#pragma once

#include <vector>

#include "team.h"

namespace atom {

class AttentionPlan : public Object {
 public:
  // A run of one request's query tokens against a run of its keys. Each KV head does every piece.
  struct Piece {
    int64_t first_token, tokens;  // in the flat batch
    int64_t position;             // of the first token, in its request
    int64_t key_begin, key_end;
    int64_t page_origin;  // pages[page_origin + key / page_size] holds a key
    int64_t partial_row;  // where the result waits for the rest of its context, or kWhole
    int64_t cost;
  };
  static constexpr int64_t kWhole = -1;

  // Query tokens whose context was split, and the `count` consecutive partial results that make it up.
  struct Merge {
    int64_t first_token, tokens, partial_row, count;
  };

  struct Place {
    int64_t page_origin, position;
  };

  AttentionPlan(int64_t query_heads, int64_t kv_heads, int64_t page_size, int64_t window, int64_t threads);

  void update(const Tensor& query_starts, const Tensor& context_lens, const Tensor& page_table, const Tensor& slots);

  // Raises unless the planned step has this many tokens and stays inside the cache.
  void check_fits(int64_t tokens, const Tensor& cache) const;

  int64_t first_key(int64_t position) const { return window ? std::max<int64_t>(0, position - window + 1) : 0; }

  // Calls body(i, page, offset) for `count` keys of a piece's request, from `first` on.
  template <class Body>
  ATOM_INLINE void for_each_key(const Piece& piece, int64_t first, int64_t count, Body&& body) const {
    const int64_t size = page_size;
    for (int64_t i = 0, index = first / size, offset = first % size; i < count; index++, offset = 0)
      for (const int64_t page = pages[piece.page_origin + index]; offset < size && i < count; offset++)
        body(i++, page, offset);
  }

  const int64_t kv_heads, group, page_size, window, threads;
  std::vector<Piece> pieces;
  std::vector<Merge> merges;
  std::vector<Place> places;  // of each real token
  std::vector<int64_t> pages, slots;
  int64_t longest = 0;       // context
  int64_t real_tokens = 0;   // the rest is padding
  int64_t partial_rows = 0;  // per KV head

 protected:
  virtual void clear();
  virtual void add_request(const Piece& request);

  // At most `tokens` of a request's queries, after the first `skipped`, with the keys that they see.
  Piece narrowed(const Piece& request, int64_t skipped, int64_t tokens) const;

 private:
  Piece read_request(int64_t first_token, int64_t tokens, int64_t context, const Tensor& page_table, int64_t request);
  void split_long_pieces();

  std::vector<Piece> unsplit_;
  int64_t pages_needed_ = 0;
  bool valid_ = false;
};

}  // namespace atom
