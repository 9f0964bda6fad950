// What attention has for one query row over some of its keys, and the order in which such results are merged.
#pragma once

#include "runtime/tensor.h"

namespace atom {

// In memory of `size` floats: the weighted sum of values, not yet divided, and its statistics.
class RowResult {
 public:
  static constexpr int64_t size(int64_t v_head_dim) { return round_up(v_head_dim, kLanes) + kLanes; }
  RowResult(float* memory, int64_t v_head_dim) : acc_(memory), v_head_dim_(v_head_dim) {}

  float* data() const { return acc_; }
  // The largest score, to which the sums are relative.
  float& row_max() const { return acc_[round_up(v_head_dim_, kLanes)]; }
  float& row_sum() const { return acc_[round_up(v_head_dim_, kLanes) + 1]; }

  // Adds the result of the same row over later keys. A result over no keys changes no bit.
  // With a `count`, it does so for that many rows, which lie back to back on both sides.
  void merge(const RowResult& later, int64_t count = 1) const;
  // Divides by the sum, which a head's sink joins if there are `sinks`.
  void write_normalized(DType dtype, char* to, const Tensor& sinks = {}, int64_t head = 0) const;

 private:
  RowResult after(int64_t rows) const { return {acc_ + rows * size(v_head_dim_), v_head_dim_}; }

  float* acc_;
  int64_t v_head_dim_;
};

// A context's blocks of keys are the leaves of a binary tree, and are merged as that tree has them. So any thread may
// compute any node of it, and a row has the same bits however its context was divided.
//
// This follows a stack of consecutive nodes, and says when its top two are to be merged.
class PairwiseOrder {
 public:
  static constexpr int kMaxDepth = 66;
  static constexpr int64_t kEnd = 0;

  // The most that the stack holds for this many blocks.
  static int64_t max_depth(int64_t num_blocks) {
    return std::min<int64_t>(num_blocks, std::bit_width(uint64_t(num_blocks)) + 2);
  }

  int64_t depth() const { return depth_; }
  void push(int64_t first_block) { levels_[depth_++] = level_of(first_block); }

  // Pops the nodes that must be merged before one that starts at `next_block`, or at kEnd.
  void pop_before(int64_t next_block) {
    while (depth_ > 1 && levels_[depth_ - 1] < level_of(next_block)) depth_--;
  }

 private:
  static int level_of(int64_t block) { return std::countr_zero(uint64_t(block)); }

  int8_t levels_[kMaxDepth];
  int64_t depth_ = 0;
};

}  // namespace atom
