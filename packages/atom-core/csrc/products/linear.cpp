// Dense layers: one input times several matrices, with the results side by side.
#include <vector>

#include "products/matmul.h"
#include "runtime/op.h"

namespace atom {
namespace {

constexpr int64_t kMaxTokensPerPass = 512;
constexpr int64_t kMinTokensPerItem = 4 * kPanel;
constexpr int64_t kItemsPerThread = 4;

class Linear final : public Op {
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
    for (int64_t first_token = 0; first_token < num_tokens; first_token += tokens_per_pass)
      run_pass(team, first_token, std::min(tokens_per_pass, num_tokens - first_token));
  }

 private:
  // One matrix's share of a pass.
  struct Projection {
    const Matrix& matrix;
    const Microkernel& kernel;
    Activations x;
    int64_t first_output;
    int64_t first_block;  // counted over all the projections
  };

  void run_pass(Team& team, int64_t first_token, int64_t num_tokens) const {
    Scratch scratch;
    std::vector<Projection> projections;
    projections.reserve(matrices_.size());
    int64_t num_outputs = 0;
    int64_t num_blocks = 0;
    for (const Matrix& matrix : matrices_) {
      const Microkernel& kernel = choose_microkernel(
          {.matrix = matrix, .x_dtype = x_.dtype, .num_tokens = num_tokens, .for_logits = out_.dtype == ATOM_FLOAT32});
      const auto alike = std::ranges::find(projections, kernel.format,
                                           [](const Projection& projection) { return projection.x.format(); });
      const Activations x =
          alike != projections.end() ? alike->x : pack(team, kernel, first_token, num_tokens, scratch);
      projections.push_back(
          {.matrix = matrix, .kernel = kernel, .x = x, .first_output = num_outputs, .first_block = num_blocks});
      num_outputs += matrix.rows();
      num_blocks += ceil_div(matrix.rows(), kernel.block_rows);
    }

    // Many threads on a narrow matrix also divide the tokens.
    const int64_t slices_wanted = ceil_div(kItemsPerThread * team.size(), num_blocks);
    const int64_t max_slices = ceil_div(num_tokens, kMinTokensPerItem);
    const int64_t tokens_per_slice = round_up(ceil_div(num_tokens, std::min(slices_wanted, max_slices)), kPanel);
    team.for_each(num_blocks * ceil_div(num_tokens, tokens_per_slice), [&](int64_t item) {
      const int64_t block = item % num_blocks;
      const int64_t offset = item / num_blocks * tokens_per_slice;
      const Projection& projection =
          *std::prev(std::ranges::upper_bound(projections, block, {}, &Projection::first_block));
      run_block(projection, block - projection.first_block, projection.x.slice(offset, tokens_per_slice),
                first_token + offset);
    });
  }

  Activations pack(Team& team, const Microkernel& kernel, int64_t first_token, int64_t num_tokens,
                   Scratch& scratch) const {
    const Activations x(kernel.format, num_tokens, x_.width(), scratch);
    team.for_rows(x.num_parts(), x.tokens_per_part() * x_.width(), [&](int64_t first, int64_t end) {
      for (int64_t part = first; part < end; part++)
        x.pack(part, x_.dtype, [&](int64_t token) { return x_.at(first_token + token); });
    });
    return x;
  }

  void run_block(const Projection& projection, int64_t block, const Activations& x, int64_t first_token) const {
    const int64_t first_row = block * projection.kernel.block_rows;
    const int64_t num_rows = std::min(projection.kernel.block_rows, projection.matrix.rows() - first_row);
    Scratch scratch;
    const Results results(x.num_tokens(), num_rows, scratch);
    multiply(projection.kernel,
             {.matrix = projection.matrix, .first_row = first_row, .num_rows = num_rows, .x = x, .out = results});
    for (int64_t token = 0; token < x.num_tokens(); token++)
      narrow(results.row(token), num_rows, out_.dtype,
             out_.at(first_token + token, projection.first_output + first_row));
  }

  Tensor out_, x_;
  std::vector<Matrix> matrices_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_linear(AtomTensor out, AtomTensor x, const AtomMatrix* matrices, int64_t num_matrices) {
  return atom::create<atom::Linear>(out, x, matrices, num_matrices);
}
