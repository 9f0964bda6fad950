// Hyper-connections: the residual has hc_mult copies. hc_pre blends them for a block, and hc_post adds its update.
#include "runtime/op.h"
#include "vectors/lanes.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int64_t kMaxCopies = 16;

void check_residual(const Tensor& residual) {
  residual.expect_floats("residual", {kAny, kAny, kAny});
  require(residual.shape[1] > 0 && residual.shape[1] <= kMaxCopies, "hc_mult must be 1 to ", kMaxCopies);
}

// to = the sum of rows[i] * factors[i * factor_stride], for `num_rows` consecutive rows of `width` floats.
void blend(const float* rows, int64_t num_rows, int64_t width, const float* factors, int64_t factor_stride, float* to) {
  for (int64_t channel = 0; channel < width; channel += kLanes) {
    Vec total{};
    for (int64_t i = 0; i < num_rows; i++) total += load(rows + i * width + channel) * factors[i * factor_stride];
    store(to + channel, total);
  }
}

// A square matrix, made doubly stochastic in place: a softmax of each row, then Sinkhorn's iterations.
class Sinkhorn {
 public:
  Sinkhorn(float* matrix, int64_t size) : matrix_(matrix), size_(size) {}

  void balance(int64_t iterations, float epsilon) {
    for (float* row = matrix_; row < matrix_ + size_ * size_; row += size_) {
      const float row_max = *std::max_element(row, row + size_);
      for (int64_t i = 0; i < size_; i++) row[i] = std::exp(row[i] - row_max);
    }
    normalize_rows(0);
    for (int64_t i = 0; i < size_ * size_; i++) matrix_[i] += epsilon;
    normalize_columns(epsilon);
    for (int64_t iteration = 1; iteration < iterations; iteration++) {
      normalize_rows(epsilon);
      normalize_columns(epsilon);
    }
  }

 private:
  void normalize_rows(float epsilon) { normalize(/*line_stride=*/size_, /*element_stride=*/1, epsilon); }
  void normalize_columns(float epsilon) { normalize(/*line_stride=*/1, /*element_stride=*/size_, epsilon); }

  void normalize(int64_t line_stride, int64_t element_stride, float epsilon) {
    for (float* line = matrix_; line < matrix_ + size_ * line_stride; line += line_stride) {
      float total = 0;
      for (int64_t i = 0; i < size_; i++) total += line[i * element_stride];
      for (int64_t i = 0; i < size_; i++) line[i * element_stride] /= total + epsilon;
    }
  }

  float* matrix_;
  int64_t size_;
};

class HcPre final : public Op {
 public:
  HcPre(const Tensor& out, const Tensor& mixing, const Tensor& residual, const Tensor& logits,
        const AtomHyperConnectionWeights& weights)
      : out_(out), mixing_(mixing), residual_(residual), logits_(logits), weights_(weights) {
    check_residual(residual);
    const int64_t num_tokens = residual.shape[0];
    const int64_t hc_mult = residual.shape[1];
    out.expect_floats("out", {num_tokens, residual.width()});
    if (mixing) mixing.expect_floats("mixing", {num_tokens, hc_mult * (hc_mult + 1)});
    logits.expect_floats("logits", {num_tokens, mixing ? hc_mult * (hc_mult + 2) : hc_mult});
    Tensor(weights.base).expect_floats("base", {logits.width()});
    Tensor(weights.scales).expect_floats("scales", {mixing ? kKindsOfLogit : 1});
  }

  void run(Team& team) const override {
    team.for_rows(residual_.shape[0], residual_.shape[1] * residual_.width(),
                  [&](int64_t first, int64_t end) { run_tokens(first, end); });
  }

 private:
  static constexpr int64_t kKindsOfLogit = 3;  // pre, post and residual

  void run_tokens(int64_t first, int64_t end) const {
    const int64_t hc_mult = residual_.shape[1];
    const int64_t hidden_size = residual_.width();
    const int64_t padded = round_up(hidden_size, kLanes);
    const int64_t num_logits = logits_.width();
    Scratch scratch;
    float* copies = scratch.floats(hc_mult * padded);
    float* blended = scratch.floats(padded);
    float* logits = scratch.floats(num_logits + kLanes);
    float* base = scratch.floats(num_logits);
    float* scales = scratch.floats(kKindsOfLogit);
    widen(weights_.base.dtype, weights_.base.data, num_logits, base);
    widen(weights_.scales.dtype, weights_.scales.data, weights_.scales.shape[0], scales);

    for (int64_t token = first; token < end; token++) {
      for (int64_t i = 0; i < hc_mult; i++)
        widen(residual_.dtype, residual_.at(token, i), hidden_size, copies + i * padded);
      Vec squares{};
      for (int64_t i = 0; i < hc_mult * padded; i += kLanes) squares += load(copies + i) * load(copies + i);
      const float inverse_rms = 1.0f / std::sqrt(sum(squares) / (hc_mult * hidden_size) + weights_.norm_epsilon);
      widen(logits_.dtype, logits_.at(token), num_logits, logits);
      for (int64_t i = 0; i < num_logits; i++)
        logits[i] = logits[i] * inverse_rms * scales[std::min(i / hc_mult, kKindsOfLogit - 1)] + base[i];

      float* pre = logits;
      for (int64_t i = 0; i < hc_mult; i++) pre[i] = sigmoid(pre[i]) + weights_.epsilon;
      blend(copies, hc_mult, padded, pre, 1, blended);
      narrow(blended, hidden_size, out_.dtype, out_.at(token));
      if (!mixing_) continue;

      float* post = pre + hc_mult;
      for (int64_t i = 0; i < hc_mult; i++) post[i] = 2 * sigmoid(post[i]);
      Sinkhorn(post + hc_mult, hc_mult).balance(weights_.sinkhorn_iters, weights_.epsilon);
      narrow(post, mixing_.width(), mixing_.dtype, mixing_.at(token));
    }
  }

  Tensor out_, mixing_, residual_, logits_;
  AtomHyperConnectionWeights weights_;
};

class HcPost final : public Op {
 public:
  HcPost(const Tensor& residual, const Tensor& update, const Tensor& mixing)
      : residual_(residual), update_(update), mixing_(mixing) {
    check_residual(residual);
    const int64_t hc_mult = residual.shape[1];
    update.expect_floats("update", {residual.shape[0], residual.width()});
    mixing.expect_floats("mixing", {residual.shape[0], hc_mult * (hc_mult + 1)});
  }

  void run(Team& team) const override {
    const int64_t hc_mult = residual_.shape[1];
    const int64_t hidden_size = residual_.width();
    const int64_t padded = round_up(hidden_size, kLanes);
    team.for_rows(residual_.shape[0], hc_mult * hidden_size, [&](int64_t first, int64_t end) {
      Scratch scratch;
      float* sources = scratch.floats((1 + hc_mult) * padded);  // the update, then the copies
      float* blended = scratch.floats(padded);
      float* mixing = scratch.floats(mixing_.width());
      for (int64_t token = first; token < end; token++) {
        widen(mixing_.dtype, mixing_.at(token), mixing_.width(), mixing);
        widen(update_.dtype, update_.at(token), hidden_size, sources);
        for (int64_t i = 0; i < hc_mult; i++)
          widen(residual_.dtype, residual_.at(token, i), hidden_size, sources + (1 + i) * padded);
        for (int64_t i = 0; i < hc_mult; i++) {
          blend(sources, 1 + hc_mult, padded, mixing + i, hc_mult, blended);
          narrow(blended, hidden_size, residual_.dtype, residual_.at(token, i));
        }
      }
    });
  }

 private:
  Tensor residual_, update_, mixing_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_hc_pre(AtomTensor out, AtomTensor mixing, AtomTensor residual, AtomTensor logits,
                        AtomHyperConnectionWeights weights) {
  return atom::create<atom::HcPre>(out, mixing, residual, logits, weights);
}

AtomObject* atom_hc_post(AtomTensor residual, AtomTensor update, AtomTensor mixing) {
  return atom::create<atom::HcPost>(residual, update, mixing);
}
