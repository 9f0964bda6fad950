#include "attention/row_result.h"

#include "vectors/math.h"

namespace atom {

void RowResult::merge(const RowResult& later) const {
  const float new_max = std::max(row_max(), later.row_max());
  const Vec factors = exp(Vec{row_max(), later.row_max()} - new_max);
  const Vec own_factor = splat(factors[0]);
  const Vec later_factor = splat(factors[1]);
  const auto merged = [&](Vec own, Vec other) { return multiply_add(own, own_factor, other * later_factor); };
  for (int64_t c = 0; c < v_head_dim_; c += kLanes) store(acc_ + c, merged(load(acc_ + c), load(later.acc_ + c)));
  row_sum() = merged(splat(row_sum()), splat(later.row_sum()))[0];
  row_max() = new_max;
}

void RowResult::write_normalized(DType dtype, char* to, const Tensor& sinks, int64_t head) const {
  const float sink = sinks ? std::exp(sinks.number(head) - row_max()) : 0;
  const float normalizer = 1.0f / (row_sum() + sink);
  for (int64_t c = 0; c < v_head_dim_; c += kLanes) store(acc_ + c, load(acc_ + c) * normalizer);
  narrow(acc_, v_head_dim_, dtype, to);
}

}  // namespace atom
