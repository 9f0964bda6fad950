// The table that tells a recurrent layer which tokens belong together, and where their state is.
#pragma once

#include <algorithm>

#include "runtime/tensor.h"

namespace atom {

// runtime/state.py defines these, and the columns of the table.
constexpr int64_t kMaxVerifiedTokens = 32;
constexpr int64_t kNoSlot = -1;

// Consecutive tokens of one request.
struct Segment {
  int64_t first_token, num_tokens;
  int64_t read_slot;   // holds the state before them, which with kNoSlot is zero
  int64_t write_slot;  // gets the state after them, unless it is kNoSlot
};

class Segments {
 public:
  Segments(const Tensor& table, int64_t num_tokens, const Tensor& state)
      : table_(table), num_tokens_(num_tokens), num_slots_(state.shape[0]) {
    table.expect_integers("segments", {kAny, kNumColumns});
    require(state.dtype == ATOM_FLOAT32, "state must be float32");
  }

  Segment operator[](int64_t i) const {
    return {.first_token = table_.integer(i, kFirstToken),
            .num_tokens = table_.integer(i, kNumTokens),
            .read_slot = table_.integer(i, kReadSlot),
            .write_slot = table_.integer(i, kWriteSlot)};
  }

  // How many segments come before the first empty one. Raises if one of them is out of bounds.
  int64_t checked_count() const {
    int64_t count = 0;
    while (count < table_.shape[0] && (*this)[count].num_tokens) check((*this)[count++]);
    return count;
  }

 private:
  enum Column { kFirstToken, kNumTokens, kReadSlot, kWriteSlot, kNumColumns };

  void check(const Segment& segment) const {
    require(
        segment.first_token >= 0 && segment.num_tokens > 0 && segment.num_tokens <= num_tokens_ - segment.first_token,
        "a segment leaves the step's ", num_tokens_, " tokens");
    require(segment.write_slot != kNoSlot || segment.num_tokens <= kMaxVerifiedTokens,
            "a segment that keeps no state has over ", kMaxVerifiedTokens, " tokens");
    const auto [lowest, highest] = std::minmax(segment.read_slot, segment.write_slot);
    require(lowest >= kNoSlot && highest < num_slots_, "a segment goes from slot ", segment.read_slot, " to ",
            segment.write_slot, ", but there are ", num_slots_);
  }

  Tensor table_;
  int64_t num_tokens_, num_slots_;
};

}  // namespace atom
