// Attention for a set of query rows, fed one block of keys at a time, as in FlashAttention (Dao et al., 2022).
// Each row keeps the largest score so far, row_max, and its sum and output relative to that. No score matrix is held.
#pragma once

#include "attention/lookahead.h"
#include "runtime/scratch.h"
#include "runtime/tensor.h"
#include "vectors/tiles.h"

namespace atom {

// Keys and values in float32, each row padded with zeros to whole vectors. There is room for kBlockKeys rows.
struct WidenedBlock {
  const float *keys, *values;
  int64_t key_stride, value_stride;
  int64_t first_key, num_keys;  // positions in the request
};

// The same where they are stored, for few query rows. Head sizes must be whole vectors.
struct StoredBlock {
  const char *keys[kBlockKeys], *values[kBlockKeys];
  int64_t first_key, num_keys;
};

// One query row's result, in memory of `size` floats: the weighted sum of values, not yet divided, and its statistics.
class RowResult {
 public:
  static constexpr int64_t size(int64_t v_head_dim) { return round_up(v_head_dim, kLanes) + kLanes; }
  RowResult(float* memory, int64_t v_head_dim) : acc_(memory), v_head_dim_(v_head_dim) {}

  float& row_max() const { return acc_[round_up(v_head_dim_, kLanes)]; }
  float& row_sum() const { return acc_[round_up(v_head_dim_, kLanes) + 1]; }

  // Adds the result of the same row over other keys.
  void merge(const RowResult& other) const;
  // Divides by the sum, which a head's sink joins if there are `sinks`.
  void write_normalized(DType dtype, char* to, const Tensor& sinks = {}, int64_t head = 0) const;

 private:
  float* acc_;
  int64_t v_head_dim_;
};

// A masked key has weight 0, but 0 times NaN is NaN. So a value that is not finite meets only the rows that see it.
class OnlineSoftmax {
 public:
  // Row r is a head of the token at `position + r / group_size`. It sees keys up to its own, `window` at most (0: all).
  struct Shape {
    int64_t num_rows, group_size, position, window, head_dim, v_head_dim;
  };

  OnlineSoftmax(const Shape& shape, Scratch& scratch);

  // Fill every row, padded with zeros to whole vectors, then call start. A `soft_cap` of 0 means none.
  float* query(int64_t row) const { return queries_ + row * key_stride_; }
  void start(float scale, float soft_cap = 0);

  // With few rows, widening a key would cost as much as using it.
  bool has_few_rows() const;
  void add_block(const WidenedBlock& block, Lookahead& next);
  void add_block(StoredBlock& block, DType dtype, Lookahead& next);

  // Call finish once, and then read the results, which lie back to back.
  void finish();
  float* results() const { return results_; }
  RowResult result(int64_t row) const { return {results_ + row * result_stride_, shape_.v_head_dim}; }

 private:
  // Keys of a block, counted from its first.
  struct KeyRange {
    int64_t begin, end;
    bool holds(int64_t key) const { return key >= begin && key < end; }
  };
  KeyRange seen_by_all(int64_t first_row, int64_t last_row, int64_t first_key, int64_t num_keys) const;
  // How far each of a vector of rows lies after a key.
  Vec distances(int64_t first_row, int64_t key) const;

  // Applies the soft cap, if there is one, to `count` vectors of scores that lie `stride` apart.
  void cap(float* scores, int64_t count, int64_t stride) const;

  // Few rows: scores are dot products, and each lane is a key or a channel.
  template <int rows, class T>
  void add_to_rows(const StoredBlock& block, Lookahead& next, int64_t first_row);
  Vec softmax_row(const StoredBlock& block, int64_t row, float* scores);

  // Many rows: each lane is a row, so that the softmax needs no sums across lanes.
  template <int vectors>
  void add_to_panel(const WidenedBlock& block, Lookahead& next, int64_t first_row);
  Vec softmax_lanes(int64_t first_row, int64_t first_key, int64_t num_keys, bool all_visible, float* scores);
  bool values_are_finite(const WidenedBlock& block, KeyRange keys) const;
  void add_visible_values(const WidenedBlock& block, int64_t num_keys, int64_t first_row, const float* probs,
                          Vec rescale);

  Shape shape_;
  float soft_cap_ = 0;
  int64_t padded_rows_, key_stride_, value_stride_, result_stride_;
  float* scores_;         // of one block: [rows][kBlockKeys] for few rows, or [kBlockKeys][kPanel]
  float* queries_;        // [rows][key_stride]
  float* results_;        // [rows][result_stride]
  float* query_panels_;   // [panels][key_stride][kPanel]
  float* output_panels_;  // [panels][value_stride][kPanel]
  float *row_max_, *row_sum_;
  float* token_of_row_;  // counted from the first
};

}  // namespace atom
