#include "team.h"

namespace atom {

class Embed final : public Op {
 public:
  Embed(const Tensor& out, const Tensor& table, const Tensor& ids) : out_(out), table_(table), ids_(ids) {
    table.expect_floats("table", {kAny, kAny});
    ids.expect_integers("ids", {kAny});
    out.expect_floats("out", {ids.shape[0], table.width()});
  }

  void run(Team& team) const override {
    for (int64_t i = 0; i < ids_.shape[0]; i++)
      require(ids_.integer(i) >= 0 && ids_.integer(i) < table_.shape[0], "token id ", ids_.integer(i),
              " is outside the vocabulary of ", table_.shape[0]);
    float* row = team.scratch(round_up(table_.width(), kLanes));
    team.for_each_row(ids_.shape[0], [&](int64_t i) {
      widen(table_.dtype, table_.at(ids_.integer(i)), table_.width(), row);
      narrow(row, table_.width(), out_.dtype, out_.at(i));
    });
  }

 private:
  Tensor out_, table_, ids_;
};

extern "C" Object* atom_embed(const Tensor& out, const Tensor& table, const Tensor& ids) {
  return create<Embed>(out, table, ids);
}

}  // namespace atom
