// Looks up the rows of an embedding table, or of a rank's shard of one.
#include "matmul/matrix.h"
#include "runtime/op.h"

namespace atom {
namespace {

// Checks the ids, and gives zeros for those that another rank's shard holds.
class Lookup : public Op {
 public:
  Lookup(const Tensor& out, const Tensor& token_ids, int64_t first_id, int64_t num_rows, int64_t vocab_size)
      : out_(out), token_ids_(token_ids), first_id_(first_id), num_rows_(num_rows), vocab_size_(vocab_size) {
    token_ids.expect_integers("token_ids", {kAny});
  }

  void run(Team& team) const override {
    for (int64_t token = 0; token < token_ids_.shape[0]; token++) {
      const int64_t id = token_ids_.integer(token);
      require(id >= 0 && id < vocab_size_, "token id ", id, " is outside the vocabulary of ", vocab_size_);
    }
    team.defer({.num_rows = token_ids_.shape[0],
                .row_size = out_.width(),
                .tensors = {&out_, &token_ids_},
                .body = [this](int64_t first, int64_t end) {
                  for (int64_t token = first; token < end; token++) look_up(token);
                }});
  }

 protected:
  virtual void copy_row(int64_t row, char* to) const = 0;

  Tensor out_;

 private:
  void look_up(int64_t token) const {
    const int64_t row = token_ids_.integer(token) - first_id_;
    if (row < 0 || row >= num_rows_) std::memset(out_.at(token), 0, out_.width() * out_.item_size);
    else copy_row(row, out_.at(token));
  }

  Tensor token_ids_;
  int64_t first_id_, num_rows_, vocab_size_;
};

class Embed final : public Lookup {
 public:
  Embed(const Tensor& out, const Tensor& table, const Tensor& token_ids, int64_t first_id, int64_t vocab_size)
      : Lookup(out, token_ids, first_id, table.shape[0], vocab_size), table_(table) {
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

 private:
  void copy_row(int64_t row, char* to) const override {
    const int64_t width = table_.width();
    if (out_.dtype == table_.dtype) {
      std::memcpy(to, table_.at(row), width * out_.item_size);
      return;
    }
    Scratch scratch;
    float* wide = scratch.floats(width);
    widen(table_.dtype, table_.at(row), width, wide);
    narrow(wide, width, out_.dtype, to);
  }

  Tensor table_;
};

class EmbedQuantized final : public Lookup {
 public:
  EmbedQuantized(const Tensor& out, const Matrix& table, const Tensor& token_ids, int64_t first_id, int64_t vocab_size)
      : Lookup(out, token_ids, first_id, table.rows(), vocab_size), table_(table) {
    out.expect_floats("out", {token_ids.shape[0], kAny});
    table.check("table", kAny, out.width());
    require(!table.bias && !table.order, "a table takes no bias and no order");
    require(!table.is_in_pair_strips(), "a repacked table must be quantized");
  }

 private:
  void copy_row(int64_t row, char* to) const override {
    Scratch scratch;
    float* wide = scratch.floats(round_up(table_.columns, kGroup));
    table_.dequantize_whole_row(row, wide);
    narrow(wide, table_.columns, out_.dtype, to);
  }

  Matrix table_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_embed(AtomTensor out, AtomTensor table, AtomTensor token_ids, int64_t first_id, int64_t vocab_size) {
  return atom::create<atom::Embed>(out, table, token_ids, first_id, vocab_size);
}

AtomObject* atom_embed_quantized(AtomTensor out, AtomMatrix table, AtomTensor token_ids, int64_t first_id,
                                 int64_t vocab_size) {
  return atom::create<atom::EmbedQuantized>(out, table, token_ids, first_id, vocab_size);
}
