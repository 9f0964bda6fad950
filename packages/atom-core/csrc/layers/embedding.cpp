// Looks up the rows of an embedding table, or of a rank's shard of one.
#include "runtime/op.h"

namespace atom {
namespace {

class Embed final : public Op {
 public:
  Embed(const Tensor& out, const Tensor& table, const Tensor& token_ids, int64_t first_id, int64_t vocab_size)
      : out_(out), table_(table), token_ids_(token_ids), first_id_(first_id), vocab_size_(vocab_size) {
    token_ids.expect_integers("token_ids", {kAny});
    if (table.dtype == ATOM_INT32) {
      table.expect_integers("table", {kAny, kAny});
      out.expect_integers("out", {token_ids.shape[0], table.width()});
      require(out.dtype == table.dtype && (table.width() <= 1 || (out.stride[1] == 1 && table.stride[1] == 1)),
              "a table of int32 needs an out of int32, and both an innermost stride of 1");
    } else {
      table.expect_floats("table", {kAny, kAny});
      out.expect_floats("out", {token_ids.shape[0], table.width()});
    }
  }

  void run(Team& team) const override {
    for (int64_t token = 0; token < token_ids_.shape[0]; token++) {
      const int64_t id = token_ids_.integer(token);
      require(id >= 0 && id < vocab_size_, "token id ", id, " is outside the vocabulary of ", vocab_size_);
    }
    team.defer({.num_rows = token_ids_.shape[0],
                .row_size = table_.width(),
                .tensors = {&out_, &token_ids_},
                .body = [this](int64_t first, int64_t end) {
                  for (int64_t token = first; token < end; token++) look_up(token);
                }});
  }

 private:
  void look_up(int64_t token) const {
    const int64_t width = table_.width();
    const int64_t row = token_ids_.integer(token) - first_id_;
    if (row < 0 || row >= table_.shape[0]) {
      std::memset(out_.at(token), 0, width * out_.item_size);
    } else if (out_.dtype == table_.dtype) {
      std::memcpy(out_.at(token), table_.at(row), width * out_.item_size);
    } else {
      Scratch scratch;
      float* wide = scratch.floats(width);
      widen(table_.dtype, table_.at(row), width, wide);
      narrow(wide, width, out_.dtype, out_.at(token));
    }
  }

  Tensor out_, table_, token_ids_;
  int64_t first_id_, vocab_size_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_embed(AtomTensor out, AtomTensor table, AtomTensor token_ids, int64_t first_id, int64_t vocab_size) {
  return atom::create<atom::Embed>(out, table, token_ids, first_id, vocab_size);
}
