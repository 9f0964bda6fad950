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

// Prefetches a few lines at a time, ahead of the rows that are being read.
class RowPrefetch {
 public:
  static constexpr int kLinesPerBurst = 8;

  // It keeps `lead` rows ahead of a block's keys and then its values, in whole bursts. There may be no `next` block.
  RowPrefetch(const KeyBlock& block, const KeyBlock* next, int64_t lead, int64_t key_bytes, int64_t value_bytes) {
    add(block, lead, INT64_MAX, key_bytes, value_bytes);
    if (next) add(*next, 0, lead, key_bytes, value_bytes);
    now_ = parts_[0];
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
    if (is_done()) now_ = parts_[++part_];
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

  // A range of a block's rows, counted through its keys and then its values.
  void add(const KeyBlock& block, int64_t begin, int64_t end, int64_t key_bytes, int64_t value_bytes) {
    const int64_t first = block.held.begin / kLinesPerBurst * kLinesPerBurst;
    const int64_t count = round_up(block.held.end - first, kLinesPerBurst);
    const auto add_part = [&](const char* const* rows, int64_t skipped, int64_t row_bytes) {
      const Rows part{.next = rows + first + std::clamp<int64_t>(begin - skipped, 0, count),
                      .end = rows + first + std::clamp<int64_t>(end - skipped, 0, count),
                      .row_bytes = row_bytes};
      if (part.next < part.end) parts_[num_parts_++] = part;
    };
    add_part(block.keys, 0, key_bytes);
    if (block.values[0] != block.keys[0]) add_part(block.values, count, value_bytes);
  }

  bool is_done() const { return now_.next >= now_.end; }

  Rows now_, parts_[5];  // which end in an empty one
  int64_t part_ = 0, num_parts_ = 0;
  int64_t byte_ = 0;
};

// Keeps memory busy during the arithmetic. A core drops a prefetch when it has too many reads in flight, so each line
// is asked for twice.
class Lookahead {
 public:
  Lookahead(const KeyBlock& block, const KeyBlock* next, int64_t far_lead, int64_t key_bytes, int64_t value_bytes)
      : near_(block, next, kBlockKeys / 2, key_bytes, value_bytes),
        far_(block, next, far_lead, key_bytes, value_bytes) {}

  template <int64_t bytes>
  ATOM_INLINE void ask_for() {
    constexpr int kBursts = ceil_div(bytes, RowPrefetch::kLinesPerBurst * kCacheLine);
    for (int i = 0; i < kBursts; i++) near_.burst();
    for (int i = 0; i < kBursts; i++) far_.burst();
  }

  void finish() { far_.finish(); }

 private:
  RowPrefetch near_, far_;
};

}  // namespace atom
