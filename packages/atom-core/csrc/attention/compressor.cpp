// DeepSeek-V4's compressor: pools each finished block of tokens into one row, by a softmax for each channel.
#include "attention/cached_rows.h"
#include "runtime/op.h"
#include "vectors/math.h"

namespace atom {
namespace {

class CompressTokens final : public Op {
 public:
  CompressTokens(const Tensor& out, const Tensor& values, AtomObject* plan, const Tensor& gates, const Tensor& bias)
      : out_(out),
        bias_(bias),
        plan_(object_as<AttentionPlan>(plan)),
        values_("values", values, plan_, kAny),
        gates_("gates", gates, plan_, values.width()) {
    out.expect_floats("out", {kAny, kAny});
    bias.expect_floats("bias", {kAny, values.width()});
    require(values.width() == out.width() || values.width() == 2 * out.width(), "a row pools one block, or two");
    require(out.width() > 0 && ratio() > 0 && values_.ratio == 1 && gates_.ratio == 1 &&
                (!plan_.window || plan_.window >= blocks_per_row() * ratio()),
            "the cache must keep every token that a row pools");
  }

  void run(Team& team) const override {
    plan_.check_fits(out_.shape[0], values_.cache);
    plan_.check_fits(out_.shape[0], gates_.cache);
    team.for_rows(out_.shape[0], ratio() * bias_.width(), [&](int64_t first, int64_t end) {
      for (int64_t token = first; token < end; token++) {
        const int64_t length = token < plan_.num_real_tokens ? values_.num_visible(token) : 0;
        if (length > 0 && length % ratio() == 0) pool(token, length);
        else std::memset(out_.at(token), 0, out_.width() * out_.item_size);
      }
    });
  }

 private:
  int64_t ratio() const { return bias_.shape[0]; }
  int64_t blocks_per_row() const { return bias_.width() / out_.width(); }

  // An online softmax over the last of the request's `length` tokens.
  void pool(int64_t token, int64_t length) const {
    const int64_t head_dim = out_.width();
    const int64_t padded = round_up(head_dim, kLanes);
    Scratch scratch;
    float* acc = scratch.floats(padded);
    float* row_max = scratch.floats(padded);
    float* row_sum = scratch.floats(padded);
    float* value = scratch.floats(padded);
    float* gate = scratch.floats(padded);
    float* bias = scratch.floats(padded);
    std::fill_n(acc, padded, 0.0f);
    std::fill_n(row_max, padded, std::numeric_limits<float>::lowest());
    std::fill_n(row_sum, padded, 0.0f);

    for (int64_t row = std::max<int64_t>(0, length - blocks_per_row() * ratio()); row < length; row++) {
      // With two blocks, a token's first channels serve the next row, and its last ones its own.
      const int64_t channel = row >= length - ratio() ? (blocks_per_row() - 1) * head_dim : 0;
      widen(values_.cache.dtype, values_.at(token, row) + channel * values_.cache.item_size, head_dim, value);
      widen(gates_.cache.dtype, gates_.at(token, row) + channel * gates_.cache.item_size, head_dim, gate);
      widen(bias_.dtype, bias_.at(row % ratio(), channel), head_dim, bias);
      for (int64_t i = 0; i < padded; i += kLanes) {
        const Vec score = nan_unless_finite(load(gate + i) + load(bias + i));
        const Vec new_max = max(score, load(row_max + i));
        const Vec rescale = exp(load(row_max + i) - new_max);
        const Vec probs = exp(score - new_max);
        store(acc + i, load(acc + i) * rescale + load(value + i) * probs);
        store(row_sum + i, load(row_sum + i) * rescale + probs);
        store(row_max + i, new_max);
      }
    }
    for (int64_t i = 0; i < padded; i += kLanes) store(acc + i, load(acc + i) / load(row_sum + i));
    narrow(acc, head_dim, out_.dtype, out_.at(token));
  }

  Tensor out_, bias_;
  const AttentionPlan& plan_;
  CachedRows values_, gates_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_compress_tokens(AtomTensor out, AtomTensor values, AtomObject* plan, AtomTensor gates,
                                 AtomTensor bias) {
  return atom::create<atom::CompressTokens>(out, values, plan, gates, bias);
}
