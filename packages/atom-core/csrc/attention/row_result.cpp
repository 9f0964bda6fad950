#include "attention/row_result.h"

#include "vectors/math.h"

namespace atom {

void RowResult::merge(const RowResult& later, int64_t count) const {
  // The statistics of a vector of rows at a time.
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t num_rows = std::min(kLanes, count - first);
    float maxima[2][kLanes] = {};
    float sums[2][kLanes] = {};
    for (int64_t i = 0; i < num_rows; i++) {
      maxima[0][i] = after(first + i).row_max();
      maxima[1][i] = later.after(first + i).row_max();
      sums[0][i] = after(first + i).row_sum();
      sums[1][i] = later.after(first + i).row_sum();
    }
    const Vec new_maxima = max(load(maxima[0]), load(maxima[1]));
    float factors[2][kLanes];
    for (int side = 0; side < 2; side++) store(factors[side], exp(load(maxima[side]) - new_maxima));
    store(maxima[0], new_maxima);
    store(sums[0], multiply_add(load(sums[0]), load(factors[0]), load(sums[1]) * load(factors[1])));

    const int64_t width = v_head_dim_;
    for (int64_t i = 0; i < num_rows; i++) {
      const RowResult own = after(first + i);
      const float* other = later.after(first + i).acc_;
      for (int64_t c = 0; c < width; c += kLanes)
        store(own.acc_ + c, multiply_add(load(own.acc_ + c), splat(factors[0][i]), load(other + c) * factors[1][i]));
      own.row_max() = maxima[0][i];
      own.row_sum() = sums[0][i];
    }
  }
}

void RowResult::write_normalized(DType dtype, char* to, const Tensor& sinks, int64_t head) const {
  const float sink = sinks ? std::exp(sinks.number(head) - row_max()) : 0;
  const float normalizer = 1.0f / (row_sum() + sink);
  for (int64_t c = 0; c < v_head_dim_; c += kLanes) store(acc_ + c, load(acc_ + c) * normalizer);
  narrow(acc_, v_head_dim_, dtype, to);
}

}  // namespace atom
