// Looks up the rows of an embedding table.
#include "runtime/op.h"

namespace atom {
namespace {

class Embed final : public Op {
 public:
  Embed(const Tensor& out, const Tensor& table, const Tensor& token_ids)
      : out_(out), table_(table), token_ids_(token_ids) {
    table.expect_floats("table", {kAny, kAny});
    token_ids.expect_integers("token_ids", {kAny});
    out.expect_floats("out", {token_ids.shape[0], table.width()});
  }

  void run(Team& team) const override {
    const int64_t num_tokens = token_ids_.shape[0];
    const int64_t vocab_size = table_.shape[0];
    const int64_t hidden_size = table_.width();
    for (int64_t token = 0; token < num_tokens; token++) {
      const int64_t id = token_ids_.integer(token);
      require(id >= 0 && id < vocab_size, "token id ", id, " is outside the vocabulary of ", vocab_size);
    }
    team.for_rows(num_tokens, hidden_size, [&](int64_t first, int64_t end) {
      Scratch scratch;
      float* row = scratch.floats(hidden_size);
      for (int64_t token = first; token < end; token++) {
        widen(table_.dtype, table_.at(token_ids_.integer(token)), hidden_size, row);
        narrow(row, hidden_size, out_.dtype, out_.at(token));
      }
    });
  }

 private:
  Tensor out_, table_, token_ids_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_embed(AtomTensor out, AtomTensor table, AtomTensor token_ids) {
  return atom::create<atom::Embed>(out, table, token_ids);
}
