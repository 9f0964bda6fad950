// One layer's experts on this rank.
#pragma once

#include <vector>

#include "matmul/matrix.h"

namespace atom {

struct Expert {
  explicit Expert(const AtomExpert& stored) : gate(stored.gate), up(stored.up), down(stored.down) {}

  void check(int64_t hidden_size, int64_t intermediate_size) const;

  // Whether the two differ in nothing but where their weights lie, so that one plan serves both.
  bool is_like(const Expert& other) const;

  Matrix gate, up, down;
};

struct ExpertTable final : AtomObject {
  static constexpr int64_t kNotLocal = -1;

  ExpertTable(const AtomExpert* stored, int64_t num_experts, const Tensor& expert_map);

  // The expert to plan from. A step finds none of them in a cache, so it reads as few as it can.
  const Expert& pattern_of(const Expert& expert) const { return are_alike ? experts[0] : expert; }

  std::vector<Expert> experts;
  bool are_alike = true;
  std::vector<int64_t> local_index;  // by global id: the place in `experts`, or kNotLocal
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
};

}  // namespace atom
