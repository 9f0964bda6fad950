// Dense layers: one input times several matrices, with the results side by side.
#include <vector>

#include "matmul/blocks.h"
#include "matmul/pair_strips.h"
#include "runtime/op.h"

namespace atom {
namespace {

constexpr int64_t kMaxTokensPerPass = 512;

class Linear final : public FusingOp {
 public:
  Linear(const Tensor& out, const Tensor& x, const AtomMatrix* matrices, int64_t num_matrices)
      : out_(out), x_(x), matrices_(matrices, matrices + num_matrices) {
    x.expect_floats("x", {kAny, kAny});
    int64_t num_outputs = 0;
    for (const Matrix& matrix : matrices_) {
      matrix.check("weight", kAny, x.width());
      num_outputs += matrix.rows();
    }
    out.expect_floats("out", {x.shape[0], num_outputs});
  }

  void run(Team& team) const override {
    const int64_t num_tokens = x_.shape[0];
    if (num_tokens == 0 || out_.width() == 0) return;
    const int64_t tokens_per_pass = round_up(even_part(num_tokens, kMaxTokensPerPass), kPanel);
    for (int64_t first = 0; first < num_tokens; first += tokens_per_pass)
      run_pass(team, out_.rows(first, tokens_per_pass), x_.rows(first, tokens_per_pass));
  }

 private:
  // One matrix's share of a pass.
  struct Projection {
    const Matrix& matrix;
    const Microkernel& kernel;
    Activations x;
    int64_t first_output;
  };

  void run_pass(Team& team, const Tensor& out, const Tensor& x) const {
    const int64_t num_tokens = x.shape[0];
    Scratch scratch;
    std::vector<Projection> projections;
    std::vector<Extent> extents;
    projections.reserve(matrices_.size());  // the deferred packing points into it
    extents.reserve(matrices_.size());
    int64_t num_outputs = 0;
    for (const Matrix& matrix : matrices_) {
      const Microkernel& kernel = choose_microkernel(
          {.matrix = matrix, .x_dtype = x.dtype, .num_tokens = num_tokens, .for_logits = out.dtype == ATOM_FLOAT32});
      const auto alike = std::ranges::find_if(
          projections, [&](const Projection& projection) { return projection.x.suit(kernel.format, matrix); });
      const bool is_new = alike == projections.end();
      const Activations packed = is_new ? Activations(kernel.format, num_tokens, matrix, scratch) : alike->x;
      projections.push_back({.matrix = matrix, .kernel = kernel, .x = packed, .first_output = num_outputs});
      if (is_new) team.defer(projections.back().x.packing_of(x));
      extents.push_back({.num_rows = matrix.rows(), .num_tokens = num_tokens, .block_rows = kernel.block_rows});
      num_outputs += matrix.rows();
    }
    const Blocks blocks(extents, team.size());
    team.account([&] { return account(); });
    team.for_each(blocks.count(), [&](int64_t item) {
      const Block block = blocks[item];
      run_block(projections[block.matmul], block, out);
    });
  }

  Account account() const {
    Account account{.name = "linear " + std::to_string(out_.width()) + " x " + std::to_string(x_.width())};
    for (const Matrix& matrix : matrices_) account.bytes += matrix.total_bytes();
    return account;
  }

  static void run_block(const Projection& projection, const Block& block, const Tensor& out) {
    const Activations x = projection.x.slice(block.first_token, block.num_tokens);
    if (projection.matrix.is_in_pair_strips() && out.dtype != ATOM_FLOAT32) {
      char* first = out.at(block.first_token, projection.first_output + block.first_row);
      return PairStrips(projection.matrix)
          .multiply_to_halves(block.first_row, block.num_rows, x, out.dtype, first, out.stride[0] * out.item_size);
    }
    Scratch scratch;
    const Results results(block.num_tokens, block.num_rows, scratch);
    multiply(projection.kernel, {.matrix = projection.matrix,
                                 .first_row = block.first_row,
                                 .num_rows = block.num_rows,
                                 .x = x,
                                 .out = results});
    for (int64_t token = 0; token < block.num_tokens; token++)
      narrow(results.row(token), block.num_rows, out.dtype,
             out.at(block.first_token + token, projection.first_output + block.first_row));
  }

  Tensor out_, x_;
  std::vector<Matrix> matrices_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_linear(AtomTensor out, AtomTensor x, const AtomMatrix* matrices, int64_t num_matrices) {
  return atom::create<atom::Linear>(out, x, matrices, num_matrices);
}
