// Attention for a set of query rows, fed one block of keys at a time. No score matrix is ever held.
#pragma once

#include <algorithm>

#include "tensor.h"
#include "tiles.h"

namespace atom {

constexpr int64_t kBlockKeys = 48;

// The cache rows of the next block. Asking memory for them a few at a time keeps it busy during the arithmetic.
class Lookahead {
 public:
  void add(const char* row, int64_t bytes) { rows_[count_++] = {row, bytes}; }

  ATOM_INLINE void fetch(int64_t rows) {
    for (const int64_t end = std::min(count_, next_ + rows); next_ < end; next_++)
      for (int64_t byte = 0; byte < rows_[next_].bytes; byte += kCacheLine)
        __builtin_prefetch(rows_[next_].start + byte, 0, 2);
  }

 private:
  struct {
    const char* start;
    int64_t bytes;
  } rows_[2 * kBlockKeys];
  int64_t count_ = 0, next_ = 0;
};

// Keys and values in float32, each row padded with zeros to whole vectors.
struct KeyBlock {
  const float *keys, *values;
  int64_t key_stride, value_stride;
  int64_t first, count;  // positions in the request
  Lookahead& next;
};

// The same where they are stored, for a stream with few rows. Widths must be whole vectors.
struct StoredBlock {
  const char *keys[kBlockKeys], *values[kBlockKeys];
  int64_t first, count;
};

// A result is `result_stride(value_width)` floats: the weighted sum of values, not yet divided, then a Totals.
struct Totals {
  float highest, weight;
};
constexpr int64_t result_stride(int64_t value_width) { return round_up(value_width, kLanes) + kLanes; }
inline Totals& totals_of(float* result, int64_t value_width) {
  return *reinterpret_cast<Totals*>(result + round_up(value_width, kLanes));
}

void write_normalized(float* result, int64_t value_width, DType dtype, char* to, const Tensor& sinks = {},
                      int64_t head = 0);

// Its whole state lies in `memory`, so making it again on the same memory resumes it.
// A hidden key has weight 0, but 0 times NaN is NaN. So a value that is not finite meets only the rows that see it.
class SoftmaxStream {
 public:
  // Row r is a head of the token at `position + r / group`. It sees keys up to its own, `window` at most (0: all).
  struct Shape {
    int64_t rows, group, position, window, key_width, value_width;
  };

  static int64_t floats_needed(const Shape& shape);
  SoftmaxStream(const Shape& shape, float* memory);

  // Fill every row, padded with zeros to whole vectors, then call start.
  float* query(int64_t row) const { return queries_ + row * key_stride_; }
  void start(float scale);
  void absorb(const KeyBlock& block);
  // With few rows, widening a key would cost as much as using it.
  bool few_rows() const;
  void absorb(StoredBlock& block, DType dtype, Lookahead& next);

  // One result per row, back to back.
  float* finish();

 private:
  // Keys of a block, counted from its first.
  struct KeyRange {
    int64_t begin, end;
    bool holds(int64_t key) const { return key >= begin && key < end; }
  };
  // Those that every row from `first_row` to `last_row` sees, of the `count` keys from position `first` on.
  KeyRange seen_by_all(int64_t first_row, int64_t last_row, int64_t first, int64_t count) const;
  bool values_are_finite(const KeyBlock& block, KeyRange keys) const;
  void add_visible_values(const KeyBlock& block, int64_t count, int64_t row, const float* weights, Vec fade);

  template <int rows, class T>
  void absorb_rows(const StoredBlock& block, Lookahead& next, int64_t first_row);
  template <int vectors>
  void absorb_panel(const KeyBlock& block, int64_t first_row);

  Shape shape_;
  int64_t padded_rows_, key_stride_, value_stride_, result_stride_;
  float *queries_, *results_, *scores_;
  // With many rows each lane is a row, so that the softmax needs no sums across lanes.
  float *query_panels_, *output_panels_, *highest_, *weights_, *offsets_;
};

}  // namespace atom
