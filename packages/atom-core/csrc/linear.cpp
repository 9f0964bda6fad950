#include <vector>

#include "matmul.h"
#include "team.h"

namespace atom {

class Linear final : public Op {
 public:
  Linear(const Tensor& out, const Tensor& x, const Matrix* matrices, int64_t count)
      : out_(out), x_(x), matrices_(matrices, matrices + count) {
    x.expect_floats("x", {kAny, kAny});
    int64_t outputs = 0;
    for (const Matrix& matrix : matrices_) {
      matrix.check("weight", kAny, x.width());
      starts_.push_back({blocks_, outputs});
      blocks_ += ceil_div(matrix.rows(), kBlockRows);
      outputs += matrix.rows();
    }
    out.expect_floats("out", {x.shape[0], outputs});
    if (kHasPairProducts && x.shape[0] > kPanel) pair_up();
    dealt_ = kLanes == 16 && x.width() % kPanel == 0 &&
             std::all_of(matrices, matrices + count, [](const Matrix& m) { return m.weight.dtype == DType::bfloat16; });
  }

  int64_t shared_floats() const override {
    return round_up(std::min(x_.shape[0], kBlockTokens), kPanel) * padded_stride(x_.width());
  }

  void run(Team& team) const override {
    const int64_t tokens = x_.shape[0];
    if (tokens == 0 || blocks_ == 0) return;
    const int64_t per_pass = round_up(ceil_div(tokens, ceil_div(tokens, kBlockTokens)), kPanel);
    for (int64_t first = 0; first < tokens; first += per_pass) {
      Packed x(team.shared(), std::min(per_pass, tokens - first), x_.width());
      x.dealt = dealt_;
      if (paired_) x.paired = true, x.as_rows = false;
      team.for_each(x.parts(),
                    [&](int64_t part) { x.pack(part, x_.dtype, [&](int64_t token) { return x_.at(first + token); }); });
      // Many threads on a narrow matrix also divide the tokens.
      const int64_t slices = std::min(ceil_div(4 * team.size(), blocks_), ceil_div(x.tokens, 4 * kPanel));
      const int64_t per_slice = round_up(ceil_div(x.tokens, slices), kPanel);
      team.for_each(blocks_ * ceil_div(x.tokens, per_slice), [&](int64_t item) {
        const int64_t offset = item / blocks_ * per_slice;
        run_block(team, item % blocks_, x.slice(offset, per_slice), first + offset);
      });
    }
  }

 private:
  struct Start {
    int64_t block, output;
  };

  // Views rows of bfloat16 as half as many floats, which packing moves without looking at them.
  void pair_up() {
    auto pairs = [](const Tensor& rows) {
      return rows.dtype == DType::bfloat16 && (rows.width() | rows.stride[0]) % 2 == 0;
    };
    auto halve = [](Tensor& rows) {
      rows.dtype = DType::float32, rows.item_size = 4, rows.shape[1] /= 2, rows.stride[0] /= 2;
    };
    paired_ =
        pairs(x_) && std::all_of(matrices_.begin(), matrices_.end(), [&](const Matrix& m) { return pairs(m.weight); });
    if (!paired_) return;
    halve(x_);
    for (Matrix& matrix : matrices_) halve(matrix.weight);
  }

  void run_block(Team& team, int64_t block, const Packed& x, int64_t first_token) const {
    size_t part = starts_.size() - 1;
    while (starts_[part].block > block) part--;
    const int64_t row = (block - starts_[part].block) * kBlockRows;
    const int64_t rows = std::min(kBlockRows, matrices_[part].rows() - row);
    float* tile = team.scratch(tile_floats(x.tokens) + multiply_scratch_floats(x.tokens));
    multiply(matrices_[part], row, rows, x, tile, tile + tile_floats(x.tokens));
    for (int64_t token = 0; token < x.tokens; token++)
      narrow(tile + token * kBlockRows, rows, out_.dtype, out_.at(first_token + token, starts_[part].output + row));
  }

  Tensor out_, x_;
  std::vector<Matrix> matrices_;
  std::vector<Start> starts_;
  int64_t blocks_ = 0;
  bool dealt_, paired_ = false;
};

extern "C" Object* atom_linear(const Tensor& out, const Tensor& x, const Matrix* matrices, int64_t count) {
  return create<Linear>(out, x, matrices, count);
}

}  // namespace atom
