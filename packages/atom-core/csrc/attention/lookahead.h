// Prefetching for rows of a paged cache, whose addresses the CPU cannot guess.
#pragma once

#include <algorithm>

#include "vectors/vec.h"

namespace atom {

constexpr int64_t kBlockKeys = 48;  // keys that attention takes at a time

// The rows of the next block. Asking memory for them a few at a time keeps it busy during the arithmetic.
class Lookahead {
 public:
  void add(const char* start, int64_t bytes) { rows_[num_rows_++] = {start, bytes}; }

  ATOM_INLINE void prefetch(int64_t num_rows) {
    const int64_t end = std::min(num_rows_, next_ + num_rows);
    for (; next_ < end; next_++)
      for (int64_t byte = 0; byte < rows_[next_].bytes; byte += kCacheLine) prefetch_to_l2(rows_[next_].start, byte);
  }

  void prefetch_rest() { prefetch(num_rows_); }

 private:
  struct Row {
    const char* start;
    int64_t bytes;
  };
  Row rows_[2 * kBlockKeys];  // keys and values
  int64_t num_rows_ = 0;
  int64_t next_ = 0;
};

}  // namespace atom
