// The keys that attention takes at a time, and their prefetching: the CPU cannot guess the addresses of a paged cache.
#pragma once

#include <algorithm>

#include "vectors/vec.h"

namespace atom {

constexpr int64_t kBlockKeys = 64;

struct KeyRange {
  int64_t begin, end;

  bool empty() const { return begin >= end; }
  bool operator==(const KeyRange&) const = default;
  int64_t first_block() const { return begin / kBlockKeys; }
  int64_t end_block() const { return ceil_div(end, kBlockKeys); }

  // The part in one block, counted from the block's start.
  KeyRange in_block(int64_t block) const {
    return {.begin = std::clamp<int64_t>(begin - block * kBlockKeys, 0, kBlockKeys),
            .end = std::clamp<int64_t>(end - block * kBlockKeys, 0, kBlockKeys)};
  }
};

// Where the keys and values of one block are stored.
struct KeyBlock {
  // Makes this the block of `keys` with that index. `find(block)` fills in the addresses of those that it holds.
  template <class Find>
  void locate(KeyRange keys, int64_t block_index, Find&& find) {
    index = block_index;
    held = keys.in_block(index);
    find(*this);
    repeat_ends();
  }

  // Gives each place outside `held` the addresses of the nearest inside, so that any may be read.
  void repeat_ends() {
    for (const char** rows : {keys, values}) {
      std::fill(rows, rows + held.begin, rows[held.begin]);
      std::fill(rows + held.end, rows + kBlockKeys, rows[held.end - 1]);
    }
  }

  int64_t index;
  KeyRange held;
  const char *keys[kBlockKeys], *values[kBlockKeys];
};

// Asks memory for the next block a few lines at a time, which keeps it busy during the arithmetic.
class Lookahead {
 public:
  static constexpr int kLinesPerBurst = 8;

  // There may be no `block`.
  Lookahead(const KeyBlock* block, int64_t key_bytes, int64_t value_bytes) {
    if (!block) return;
    const int64_t first = block->held.begin / kLinesPerBurst * kLinesPerBurst;
    now_ = {.next = block->keys + first, .end = block->keys + block->held.end, .row_bytes = key_bytes};
    if (block->values[first] != block->keys[first])
      later_ = {.next = block->values + first, .end = block->values + block->held.end, .row_bytes = value_bytes};
  }

  ATOM_INLINE void burst() {
    if (is_done()) return;
    // Memory is fastest in order, so rows that lie back to back are asked for as one.
    const char* first = now_.next[0];
    if (now_.next[kLinesPerBurst - 1] - first == (kLinesPerBurst - 1) * now_.row_bytes) {
      ATOM_UNROLL for (int i = 0; i < kLinesPerBurst; i++)
        prefetch_to_l1(first, byte_ * kLinesPerBurst + i * kCacheLine);
    } else {
      ATOM_UNROLL for (int i = 0; i < kLinesPerBurst; i++)
        prefetch_to_l2(now_.next[i], byte_);
    }
    byte_ += kCacheLine;
    if (byte_ < now_.row_bytes) return;
    byte_ = 0;
    now_.next += kLinesPerBurst;
    if (is_done()) now_ = std::exchange(later_, {});
  }

  void finish() {
    while (!is_done()) burst();
  }

 private:
  struct Rows {
    const char* const* next = nullptr;
    const char* const* end = nullptr;
    int64_t row_bytes = 0;
  };

  bool is_done() const { return now_.next >= now_.end; }

  Rows now_, later_;
  int64_t byte_ = 0;
};

}  // namespace atom
