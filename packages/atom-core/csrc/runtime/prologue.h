// Light work, such as a norm or RoPE, gets no phase of its own. It waits, and is done at the start of the next phase.
//
// Consecutive ops of this kind are fused: a part of the prologue is a few tokens, taken through all of those ops.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "runtime/tensor.h"

namespace atom {

// A loop whose rows do not depend on each other.
struct RowWork {
  int64_t num_rows;
  int64_t row_size;      // in elements of a cheap vector loop
  int64_t row_unit = 1;  // a range starts at a multiple of this power of two
  // Those of which row i touches only index i of the first dimension, in fused work. With none, it is never fused.
  std::array<const Tensor*, 3> tensors = {};
  std::function<void(int64_t first, int64_t end)> body;
};

class Prologue {
 public:
  bool empty() const { return steps_.empty(); }
  // Whether each row of `work` depends only on the same row of what is waiting.
  bool can_fuse(const RowWork& work) const;
  void add(RowWork work) { steps_.push_back(std::move(work)); }
  void clear() { steps_.clear(); }

  int64_t num_parts(int64_t num_threads) const;
  void run_part(int64_t part, int64_t num_parts) const;

 private:
  int64_t row_unit() const;

  std::vector<RowWork> steps_;
};

}  // namespace atom
