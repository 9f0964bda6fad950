// Fused experts. Pairs of token and expert are sorted by expert, and go through their MLPs together with any shared
// one. Each token's weighted sum is then left to the next phase.
#include <memory>
#include <optional>

#include "moe/lora_pass.h"
#include "moe/mlp_pass.h"
#include "moe/sorting.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

// The output of each MLP for each token of a pass, in float32. It lasts until the tokens' sums are made.
class Outputs {
 public:
  Outputs(const ExpertTable& table, const Tensor& topk_ids, bool has_shared_mlp, int64_t hidden_size)
      : pairs_(table, topk_ids, scratch_),
        stride_(padded_stride(hidden_size)),
        rows_(scratch_.floats((pairs_.num_slots() + (has_shared_mlp ? topk_ids.shape[0] : 0)) * stride_)) {}

  const SortedPairs& pairs() const { return pairs_; }
  float* of_slot(int64_t slot) const { return rows_ + slot * stride_; }
  float* of_shared_mlp(int64_t token) const { return of_slot(pairs_.num_slots() + token); }
  int64_t row_bytes() const { return stride_ * sizeof(float); }

 private:
  Scratch scratch_{Scratch::kPastTheOp};
  SortedPairs pairs_;
  int64_t stride_;
  float* rows_;
};

class Moe final : public Op {
 public:
  Moe(const Tensor& out, const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, AtomObject* experts,
      const AtomActivation& activation, const Tensor& shared, const AtomMlp* shared_mlp, bool rounds_intermediate,
      const Tensor& token_loras, const AtomLowRank* updates, int64_t num_updates, const AtomLowRank* shared_updates,
      int64_t num_shared_updates)
      : out_(out),
        x_(x),
        topk_ids_(topk_ids),
        topk_weights_(topk_weights),
        shared_(shared),
        token_loras_(token_loras),
        table_(object_as<ExpertTable>(experts)),
        activation_(activation),
        rounds_intermediate_(rounds_intermediate) {
    x.expect_floats("x", {kAny, table_.experts.empty() ? kAny : table_.hidden_size});
    out.expect_floats("out", {x.shape[0], x.width()});
    if (shared) shared.expect_floats("shared", {x.shape[0], x.width()});
    topk_ids.expect_integers("topk_ids", {x.shape[0], kAny});
    topk_weights.expect_floats("topk_weights", {x.shape[0], topk_ids.width()});
    require(topk_weights.dtype == ATOM_FLOAT32, "topk_weights must be float32");
    if (shared_mlp) {
      require(!shared, "the shared experts come as their output or as their matrices, not both");
      shared_mlp_.emplace(shared_mlp->matrices);
      shared_mlp_->check(x.width(), shared_mlp_->gate.rows());
      shared_activation_ = shared_mlp->activation;
      shared_updates_ = list_mlp_updates(shared_updates, num_shared_updates, x.width(), shared_mlp_->gate.rows());
    }
    require(shared_mlp || !num_shared_updates, "updates of the shared experts need their matrices");
    if (token_loras || num_updates || num_shared_updates) token_loras.expect_integers("token_loras", {x.shape[0]});
    updates_ = list_mlp_updates(updates, num_updates, x.width(), table_.intermediate_size, table_.experts.size());
  }

  void run(Team& team) const override {
    constexpr int64_t kMaxFloatsPerPass = 32 << 20;  // bounds the memory of a long prompt
    const int64_t num_tokens = x_.shape[0];
    if (num_tokens == 0) return;
    check_ids();
    const int64_t floats_per_token = std::max<int64_t>(1, topk_ids_.width() * (x_.width() + table_.intermediate_size));
    const int64_t tokens_per_pass = even_part(num_tokens, std::max<int64_t>(1, kMaxFloatsPerPass / floats_per_token));
    for (int64_t first = 0; first < num_tokens; first += tokens_per_pass) {
      team.finish_deferred();  // the sums of the pass before, whose memory this one takes
      run_pass(team, first, x_.rows(first, tokens_per_pass));
    }
  }

 private:
  void check_ids() const {
    const int64_t num_experts = table_.local_index.size();
    for (int64_t token = 0; token < topk_ids_.shape[0]; token++)
      for (int64_t choice = 0; choice < topk_ids_.width(); choice++) {
        const int64_t id = topk_ids_.integer(token, choice);
        require(id >= 0 && id < num_experts, "expert id ", id, " is not one of the ", num_experts, " experts");
      }
  }

  void run_pass(Team& team, int64_t first_token, const Tensor& x) const {
    const int64_t num_tokens = x.shape[0];
    const auto outputs = std::make_shared<const Outputs>(table_, topk_ids_.rows(first_token, num_tokens),
                                                         shared_mlp_.has_value(), x.width());
    run_mlps(team, x, token_loras_.rows(first_token, num_tokens), list_batches(*outputs));
    RowWork sums{.num_rows = num_tokens,
                 .row_size = topk_ids_.width() * x.width(),
                 .body = [this, outputs, first_token](int64_t first, int64_t end) {
                   for (int64_t token = first; token < end; token++) combine(*outputs, token, first_token + token);
                 }};
    if (num_tokens == x_.shape[0]) sums.tensors = {&out_, &shared_, &topk_weights_};
    team.defer(std::move(sums));
  }

  std::vector<MlpBatch> list_batches(const Outputs& outputs) const {
    std::vector<MlpBatch> batches;
    batches.reserve(outputs.pairs().batches().size() + 1);
    if (shared_mlp_)
      batches.push_back({.mlp = *shared_mlp_,
                         .pattern = *shared_mlp_,
                         .activation = shared_activation_,
                         .tokens = {},
                         .rounds_intermediate = true,
                         .out = reinterpret_cast<char*>(outputs.of_shared_mlp(0)),
                         .out_row_bytes = outputs.row_bytes(),
                         .out_dtype = ATOM_FLOAT32,
                         .updates = shared_updates_});
    for (const SortedPairs::Batch& batch : outputs.pairs().batches())
      batches.push_back({.mlp = batch.expert,
                         .pattern = table_.pattern_of(batch.expert),
                         .activation = activation_,
                         .tokens = batch.tokens,
                         .rounds_intermediate = rounds_intermediate_,
                         .out = reinterpret_cast<char*>(outputs.of_slot(batch.first_slot)),
                         .out_row_bytes = outputs.row_bytes(),
                         .out_dtype = ATOM_FLOAT32,
                         .updates = updates_,
                         .expert = &batch.expert - table_.experts.data()});
    return batches;
  }

  // In the order of the token's choices, so that the sum does not depend on the threads.
  void combine(const Outputs& outputs, int64_t token_of_pass, int64_t token) const {
    const int64_t hidden_size = x_.width();
    Scratch scratch;
    float* total = scratch.floats(hidden_size);
    if (shared_mlp_) std::copy_n(outputs.of_shared_mlp(token_of_pass), round_up(hidden_size, kLanes), total);
    else if (shared_) widen(shared_.dtype, shared_.at(token), hidden_size, total);
    else std::fill_n(total, round_up(hidden_size, kLanes), 0.0f);
    for (int64_t choice = 0; choice < topk_ids_.width(); choice++) {
      const int32_t slot = outputs.pairs().slot(token_of_pass, choice);
      if (slot == SortedPairs::kNoSlot) continue;
      const float weight = read<float>(topk_weights_.at(token, choice));
      const float* values = outputs.of_slot(slot);
      for (int64_t i = 0; i < hidden_size; i += kLanes) store(total + i, load(total + i) + weight * load(values + i));
    }
    narrow(total, hidden_size, out_.dtype, out_.at(token));
  }

  Tensor out_, x_, topk_ids_, topk_weights_, shared_, token_loras_;
  const ExpertTable& table_;
  AtomActivation activation_;
  bool rounds_intermediate_;
  std::optional<Expert> shared_mlp_;
  AtomActivation shared_activation_{};
  std::vector<LowRank> updates_, shared_updates_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_moe(AtomTensor out, AtomTensor x, AtomTensor topk_ids, AtomTensor topk_weights, AtomObject* experts,
                     AtomActivation activation, AtomTensor shared, const AtomMlp* shared_mlp, bool rounds_intermediate,
                     AtomTensor token_loras, const AtomLowRank* updates, int64_t num_updates,
                     const AtomLowRank* shared_updates, int64_t num_shared_updates) {
  return atom::create<atom::Moe>(out, x, topk_ids, topk_weights, experts, activation, shared, shared_mlp,
                                 rounds_intermediate, token_loras, updates, num_updates, shared_updates,
                                 num_shared_updates);
}
