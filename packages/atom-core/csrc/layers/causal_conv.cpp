// A recurrent layer's short convolution over time, channel by channel, with any bias and any SiLU.
#include "layers/segments.h"
#include "runtime/op.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr int64_t kChunkTokens = 16;

class CausalConv final : public Op {
 public:
  CausalConv(const Tensor& x, const Tensor& filters, const Tensor& bias, bool silu, const Tensor& conv_state,
             const Tensor& segments)
      : x_(x),
        filters_(filters),
        bias_(bias),
        silu_(silu),
        conv_state_(conv_state),
        segments_(segments, x.shape[0], conv_state) {
    x.expect_floats("x", {kAny, kAny, kAny});
    filters.expect_floats("filters", {kAny, x.shape[1], x.width()});
    if (bias) bias.expect_floats("bias", {x.shape[1], x.width()});
    conv_state.expect_floats("conv_state", {kAny, filters.shape[0] - 1, x.shape[1], x.width()});
    require(filters.shape[0] > 0, "a convolution needs a kernel size of at least 1");
  }

  void run(Team& team) const override {
    const int64_t num_heads = x_.shape[1];
    const int64_t num_segments = segments_.checked_count();
    if (num_segments == 0) return;
    const int64_t products_per_head = ceil_div(x_.shape[0], num_segments) * filters_.shape[0] * x_.width();
    team.account([] { return Account{.name = "convolution"}; });
    team.for_rows(num_segments * num_heads, products_per_head, [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; i++) convolve(segments_[i / num_heads], i % num_heads);
    });
  }

 private:
  void convolve(const Segment& segment, int64_t head) const {
    const int64_t kernel_size = filters_.shape[0];
    const int64_t history = kernel_size - 1;
    const int64_t head_dim = x_.width();
    const int64_t padded = round_up(head_dim, kLanes);
    Scratch scratch;
    float* filters = scratch.floats(kernel_size * padded);
    float* bias = scratch.floats(padded);
    float* inputs = scratch.floats((history + kChunkTokens) * padded);  // from the oldest in the state

    for (int64_t i = 0; i < kernel_size; i++)
      widen(filters_.dtype, filters_.at(i, head), head_dim, filters + i * padded);
    if (bias_) widen(bias_.dtype, bias_.at(head), head_dim, bias);
    else std::fill_n(bias, padded, 0.0f);
    if (segment.read_slot == kNoSlot) std::fill_n(inputs, history * padded, 0.0f);
    else
      for (int64_t i = 0; i < history; i++)
        widen(ATOM_FLOAT32, conv_state_.at(segment.read_slot, i, head), head_dim, inputs + i * padded);

    for (int64_t done = 0; done < segment.num_tokens; done += kChunkTokens) {
      const int64_t first_token = segment.first_token + done;
      const int64_t count = std::min(kChunkTokens, segment.num_tokens - done);
      for (int64_t t = 0; t < count; t++)
        widen(x_.dtype, x_.at(first_token + t, head), head_dim, inputs + (history + t) * padded);
      for (int64_t t = 0; t < count; t++) {
        if (done + kChunkTokens + t < segment.num_tokens)
          for (int64_t byte = 0; byte < head_dim * x_.item_size; byte += kCacheLine)
            prefetch_to_l1(x_.at(first_token + kChunkTokens + t, head), byte);
        float* oldest = inputs + t * padded;
        filter_into_oldest(oldest, filters, bias, kernel_size, padded);
        narrow(oldest, head_dim, x_.dtype, x_.at(first_token + t, head));
      }
      std::copy_n(inputs + count * padded, history * padded, inputs);
    }

    if (segment.write_slot != kNoSlot)
      for (int64_t i = 0; i < history; i++)
        narrow(inputs + i * padded, head_dim, ATOM_FLOAT32, conv_state_.at(segment.write_slot, i, head));
  }

  // One token's output replaces the oldest of its inputs, which no later token reads. Both are [kernel_size][width].
  void filter_into_oldest(float* inputs, const float* filters, const float* bias, int64_t kernel_size,
                          int64_t width) const {
    for (int64_t c = 0; c < width; c += kLanes) {
      Vec total = load(bias + c);
      for (int64_t i = 0; i < kernel_size; i++)
        total = multiply_add(load(inputs + i * width + c), load(filters + i * width + c), total);
      store(inputs + c, silu_ ? total * sigmoid(total) : total);
    }
  }

  Tensor x_, filters_, bias_;
  bool silu_;
  Tensor conv_state_;
  Segments segments_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_causal_conv(AtomTensor x, AtomTensor filters, AtomTensor conv_state, AtomTensor segments) {
  return atom::create<atom::CausalConv>(x, filters, /*bias=*/AtomTensor{}, /*silu=*/true, conv_state, segments);
}

AtomObject* atom_custom_short_conv(AtomTensor x, AtomTensor filters, AtomTensor bias, bool silu, AtomTensor conv_state,
                                   AtomTensor segments) {
  return atom::create<atom::CausalConv>(x, filters, bias, silu, conv_state, segments);
}
