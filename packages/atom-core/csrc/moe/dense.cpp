// The dense gated MLP, which is one expert that every token goes through.
#include "moe/mlp_pass.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

constexpr int64_t kMaxTokensPerPass = 512;

class GatedMlp final : public FusingOp {
 public:
  GatedMlp(const Tensor& out, const Tensor& x, const AtomMlp& mlp)
      : out_(out), x_(x), mlp_(mlp.matrices), activation_(mlp.activation) {
    x.expect_floats("x", {kAny, kAny});
    out.expect_floats("out", {x.shape[0], x.width()});
    mlp_.check(x.width(), mlp_.gate.rows());
  }

  void run(Team& team) const override {
    const int64_t num_tokens = x_.shape[0];
    if (num_tokens == 0) return;
    const int64_t tokens_per_pass = round_up(even_part(num_tokens, kMaxTokensPerPass), kPanel);
    for (int64_t first = 0; first < num_tokens; first += tokens_per_pass) {
      const MlpBatch batch{.mlp = mlp_,
                           .pattern = mlp_,
                           .activation = activation_,
                           .tokens = {},
                           .rounds_intermediate = true,
                           .out = out_.at(first),
                           .out_row_bytes = out_.stride[0] * out_.item_size,
                           .out_dtype = out_.dtype};
      run_mlps(team, x_.rows(first, tokens_per_pass), {&batch, 1});
    }
  }

 private:
  Tensor out_, x_;
  Expert mlp_;
  AtomActivation activation_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_gated_mlp(AtomTensor out, AtomTensor x, AtomMlp mlp) {
  return atom::create<atom::GatedMlp>(out, x, mlp);
}
