// Attention residuals: each token blends the outputs of its earlier blocks of layers, by a softmax of their scores.
#include "runtime/op.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

class MixResiduals final : public Op {
 public:
  MixResiduals(const Tensor& out, const Tensor& residuals, const Tensor& query, float epsilon)
      : out_(out), residuals_(residuals), query_(query), epsilon_(epsilon) {
    residuals.expect_floats("residuals", {kAny, kAny, kAny});
    require(residuals.shape[1] > 0, "there must be a residual to mix");
    out.expect_floats("out", {residuals.shape[0], residuals.width()});
    query.expect_floats("query", {residuals.width()});
  }

  void run(Team& team) const override {
    team.for_each(out_.shape[0], [&](int64_t token) { mix(token); });
  }

 private:
  // An online softmax, so that each residual is read once.
  void mix(int64_t token) const {
    const int64_t dim = out_.width();
    Scratch scratch;
    float* query = scratch.floats(dim);
    float* residual = scratch.floats(dim);
    float* total = scratch.floats(dim);
    widen(query_.dtype, query_.data, dim, query);
    std::fill_n(total, round_up(dim, kLanes), 0.0f);
    float max_score = -kInfinity;
    float weight_sum = 0;
    for (int64_t source = 0; source < residuals_.shape[1]; source++) {
      widen(residuals_.dtype, residuals_.at(token, source), dim, residual);
      const float score = score_of(residual, query);
      const float new_max = std::max(max_score, score);
      const float rescale = std::exp(max_score - new_max);
      const float weight = std::exp(score - new_max);
      for (int64_t c = 0; c < dim; c += kLanes)
        store(total + c, load(total + c) * rescale + load(residual + c) * weight);
      weight_sum = weight_sum * rescale + weight;
      max_score = new_max;
    }
    for (int64_t c = 0; c < dim; c += kLanes) store(total + c, load(total + c) / weight_sum);
    narrow(total, dim, out_.dtype, out_.at(token));
  }

  float score_of(const float* residual, const float* query) const {
    Vec products{};
    Vec squares{};
    for (int64_t c = 0; c < out_.width(); c += kLanes) {
      products += load(residual + c) * load(query + c);
      squares += load(residual + c) * load(residual + c);
    }
    return sum(products) / std::sqrt(sum(squares) / out_.width() + epsilon_);
  }

  Tensor out_, residuals_, query_;
  float epsilon_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_custom_mix_residuals(AtomTensor out, AtomTensor residuals, AtomTensor query, float epsilon) {
  return atom::create<atom::MixResiduals>(out, residuals, query, epsilon);
}
