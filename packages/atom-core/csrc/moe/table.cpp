#include "moe/table.h"

namespace atom {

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
