// Gives one LoRA's tokens the results of a layer that it has replaced, wholly or in part.
#include <cstring>

#include "runtime/op.h"

namespace atom {
namespace {

class ReplaceRows final : public Op {
 public:
  ReplaceRows(const Tensor& out, const Tensor& source, const Tensor& token_loras, int64_t lora, const Tensor& rows,
              const Tensor& columns)
      : out_(out), source_(source), token_loras_(token_loras), rows_(rows), columns_(columns), lora_(lora) {
    out.expect_floats("out", {kAny, kAny});
    source.expect_floats("source", {rows ? kAny : out.shape[0], columns ? kAny : out.width()});
    require(source.dtype == out.dtype, "out and source must have the same dtype");
    token_loras.expect_integers("token_loras", {out.shape[0]});
    if (rows) rows.expect_integers("rows", {out.shape[0]});
    if (columns) columns.expect_integers("columns", {source.width()});
  }

  void run(Team& team) const override {
    for (int64_t token = 0; token < out_.shape[0]; token++)
      require(row_of(token) < source_.shape[0], "row ", row_of(token), " is not one of the ", source_.shape[0]);
    for (int64_t i = 0; columns_ && i < source_.width(); i++) {
      const int64_t column = columns_.integer(i);
      require(column >= 0 && column < out_.width(), "column ", column, " is not one of the ", out_.width());
    }
    team.for_rows(out_.shape[0], source_.width(), [&](int64_t first, int64_t end) {
      for (int64_t token = first; token < end; token++)
        if (token_loras_.integer(token) == lora_ && row_of(token) >= 0) replace(token, row_of(token));
    });
  }

 private:
  int64_t row_of(int64_t token) const { return rows_ ? rows_.integer(token) : token; }

  void replace(int64_t token, int64_t row) const {
    if (!columns_) {
      std::memmove(out_.at(token), source_.at(row), out_.width() * out_.item_size);
      return;
    }
    for (int64_t i = 0; i < source_.width(); i++)
      std::memmove(out_.at(token, columns_.integer(i)), source_.at(row, i), out_.item_size);
  }

  Tensor out_, source_, token_loras_, rows_, columns_;
  int64_t lora_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_replace_rows(AtomTensor out, AtomTensor source, AtomTensor token_loras, int64_t lora, AtomTensor rows,
                              AtomTensor columns) {
  return atom::create<atom::ReplaceRows>(out, source, token_loras, lora, rows, columns);
}
