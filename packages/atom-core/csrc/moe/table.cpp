#include "moe/table.h"

#include <array>
#include <tuple>

namespace atom {
namespace {

bool are_alike(const Matrix& a, const Matrix& b) {
  const auto have_one_form = [&](const Tensor Matrix::* field) {
    return (a.*field).dtype == (b.*field).dtype && std::ranges::equal((a.*field).shape, (b.*field).shape);
  };
  const auto blocks_of = [](const Matrix& matrix) {
    return std::tuple(matrix.rows_per_scale, matrix.columns_per_scale, matrix.columns_per_super);
  };
  constexpr std::array kTensors{&Matrix::weight, &Matrix::scales,       &Matrix::zeros,
                                &Matrix::mins,   &Matrix::super_scales, &Matrix::packed};
  return a.encoding_row == b.encoding_row && a.centre == b.centre && a.order.data == b.order.data &&
         blocks_of(a) == blocks_of(b) && std::ranges::all_of(kTensors, have_one_form);
}

}  // namespace

bool Expert::is_like(const Expert& other) const {
  return are_alike(gate, other.gate) && are_alike(up, other.up) && are_alike(down, other.down);
}

void Expert::check(int64_t hidden_size, int64_t intermediate_size) const {
  gate.check("gate", intermediate_size, hidden_size);
  up.check("up", intermediate_size, hidden_size);
  down.check("down", hidden_size, intermediate_size);
}

ExpertTable::ExpertTable(const AtomExpert* stored, int64_t num_experts, const Tensor& expert_map) {
  for (int64_t i = 0; i < num_experts; i++) experts.emplace_back(stored[i]);
  if (num_experts > 0) {
    intermediate_size = experts[0].gate.rows();
    hidden_size = experts[0].down.rows();
  }
  for (const Expert& expert : experts) expert.check(hidden_size, intermediate_size);
  are_alike = std::ranges::all_of(experts, [&](const Expert& expert) { return expert.is_like(experts[0]); });
  expert_map.expect_integers("expert_map", {kAny});
  for (int64_t id = 0; id < expert_map.shape[0]; id++) {
    const int64_t index = expert_map.integer(id);
    require(index >= kNotLocal && index < num_experts, "expert_map names local expert ", index, " of ", num_experts);
    local_index.push_back(index);
  }
}

}  // namespace atom

AtomObject* atom_expert_table(const AtomExpert* experts, int64_t num_experts, AtomTensor expert_map) {
  return atom::create<atom::ExpertTable>(experts, num_experts, expert_map);
}
