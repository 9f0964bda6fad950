// Prefetching for rows of a paged cache, whose addresses the CPU cannot guess.
#pragma once

#include "vectors/vec.h"

namespace atom {

constexpr int64_t kBlockKeys = 64;  // keys that attention takes at a time

// The rows of the next block. Asking memory for them a few at a time keeps it busy during the arithmetic.
class Lookahead {
 public:
  Lookahead() {}  // which leaves the rows uninitialized

  void add(const char* start, int64_t bytes) { rows_[num_rows_++] = {start, bytes}; }

  // Asks for about this many bytes more, in whole rows.
  ATOM_INLINE void prefetch(int64_t bytes) {
    int64_t next = next_;
    int64_t owed = owed_ + bytes;
    for (; owed > 0 && next < num_rows_; next++) {
      const Row row = rows_[next];
      for (int64_t byte = 0; byte < row.bytes; byte += kCacheLine) prefetch_to_l2(row.start, byte);
      owed -= row.bytes;
    }
    next_ = next;
    owed_ = owed;
  }

  void prefetch_rest() { prefetch(INT32_MAX); }

 private:
  struct Row {
    const char* start;
    int64_t bytes;
  };
  Row rows_[2 * kBlockKeys];  // keys and values
  int64_t num_rows_ = 0;
  int64_t next_ = 0;
  int64_t owed_ = 0;
};

}  // namespace atom
