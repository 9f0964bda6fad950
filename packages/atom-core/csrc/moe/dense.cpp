// The dense gated MLP, which is one expert that every token goes through.
#include "moe/lora_pass.h"
#include "moe/mlp_pass.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

constexpr int64_t kMaxTokensPerPass = 512;

class GatedMlp final : public FusingOp {
 public:
  GatedMlp(const Tensor& out, const Tensor& x, const AtomMlp& mlp, const Tensor& token_loras,
           const AtomLowRank* updates, int64_t num_updates)
      : out_(out), x_(x), token_loras_(token_loras), mlp_(mlp.matrices), activation_(mlp.activation) {
    x.expect_floats("x", {kAny, kAny});
    out.expect_floats("out", {x.shape[0], x.width()});
    mlp_.check(x.width(), mlp_.gate.rows());
    if (token_loras || num_updates) token_loras.expect_integers("token_loras", {x.shape[0]});
    updates_ = list_mlp_updates(updates, num_updates, x.width(), mlp_.gate.rows());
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
                           .out_dtype = out_.dtype,
                           .updates = updates_};
      run_mlps(team, x_.rows(first, tokens_per_pass), token_loras_.rows(first, tokens_per_pass), {&batch, 1});
    }
  }

 private:
  Tensor out_, x_, token_loras_;
  Expert mlp_;
  AtomActivation activation_;
  std::vector<LowRank> updates_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_gated_mlp(AtomTensor out, AtomTensor x, AtomMlp mlp, AtomTensor token_loras,
                           const AtomLowRank* updates, int64_t num_updates) {
  return atom::create<atom::GatedMlp>(out, x, mlp, token_loras, updates, num_updates);
}
