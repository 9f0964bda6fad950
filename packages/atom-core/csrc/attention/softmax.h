// Attention for a set of query rows, one block of keys at a time, as in Flash-Decoding (Dao et al., 2023).
//
// Blocks start at multiples of kBlockKeys in their context, and each has a softmax of its own. Every sum in a block
// runs in one lane and in order. So a row's result does not depend on the other rows.
#pragma once

#include "attention/key_block.h"
#include "attention/row_result.h"
#include "runtime/scratch.h"

namespace atom {

// What one row adds to its products with the keys, by how far each key lies after the row's own token.
struct DistanceBias {
  // A table goes on for this many numbers beyond its reach, on each side, and repeats its ends there.
  static constexpr int64_t kMargin = kBlockKeys;

  const float* of_block(int64_t block) const {
    return at_zero + std::clamp(block * kBlockKeys - position, -reach - kMargin, reach);
  }

  const float* at_zero;
  int64_t reach, position;
};

// A masked key has weight 0, but 0 times NaN is NaN. So a value that is not finite meets only the rows that see it.
class Softmax {
 public:
  struct Shape {
    int64_t num_rows, num_blocks;
    int64_t head_dim, v_head_dim;
    DType cache_dtype;
    bool may_round;  // queries and probabilities to bfloat16, where that is faster
    float scale;
    float soft_cap = 0;                    // or none
    const DistanceBias* biases = nullptr;  // by row, or none
  };

  Softmax(const Shape& shape, Scratch& scratch);

  // Each row needs this before any block.
  void set_row(int64_t row, DType dtype, const char* query, KeyRange seen);

  // Blocks must follow each other. `find` is as KeyBlock::locate takes it. Any `upcoming` block
  // is prefetched beside the last.
  template <class Find>
  void add_keys(KeyRange keys, Find&& find, const KeyBlock* upcoming = nullptr) {
    KeyBlock blocks[2];
    const auto found = [&](int64_t index) {
      blocks[index % 2].locate(keys, index, find);
      return &blocks[index % 2];
    };
    const KeyBlock* block = keys.empty() ? nullptr : found(keys.first_block());
    while (block) {
      const KeyBlock* next = block->index + 1 < keys.end_block() ? found(block->index + 1) : nullptr;
      add_block(*block, next ? next : upcoming);
      block = next;
    }
  }

  // Call finish once, after at least one block, and then read the results.
  void finish();
  RowResult result(int64_t row) const { return stacked(row, 0); }

 private:
  template <class Words>
  class BlockPass;

  void add_block(const KeyBlock& block, const KeyBlock* next);
  RowResult stacked(int64_t row, int64_t depth) const {
    return {results_ + (depth * shape_.num_rows + row) * result_stride_, shape_.v_head_dim};
  }
  // Merges some rows' results from depth `top` down, until `depth` are left.
  void merge_down(int64_t first_row, int64_t num_rows, int64_t top, int64_t depth) const;

  Shape shape_;
  bool in_pairs_;
  int64_t query_stride_, result_stride_;
  float* queries_;  // [rows][words]
  KeyRange* seen_;  // by row
  float* results_;  // [depth][rows][result_stride]
  KeyRange seen_by_all_{.begin = 0, .end = INT64_MAX};
  PairwiseOrder order_;
};

}  // namespace atom
