// The delta net's short convolution over time, channel by channel, followed by SiLU.
#include "layers/segments.h"
#include "runtime/op.h"
#include "vectors/math.h"

namespace atom {
namespace {

class CausalConv final : public Op {
 public:
  CausalConv(const Tensor& x, const Tensor& filters, const Tensor& conv_state, const Tensor& segments)
      : x_(x), filters_(filters), conv_state_(conv_state), segments_(segments, x.shape[0], conv_state) {
    x.expect_floats("x", {kAny, kAny, kAny});
    filters.expect_floats("filters", {kAny, x.shape[1], x.width()});
    conv_state.expect_floats("conv_state", {kAny, filters.shape[0] - 1, x.shape[1], x.width()});
    require(filters.shape[0] > 0, "a convolution needs a kernel size of at least 1");
  }

  void run(Team& team) const override {
    const int64_t num_heads = x_.shape[1];
    const int64_t num_segments = segments_.checked_count();
    if (num_segments == 0) return;
    const int64_t products_per_head = ceil_div(x_.shape[0], num_segments) * filters_.shape[0] * x_.width();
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
    float* ring = scratch.floats(kernel_size * padded);
    float* out = scratch.floats(padded);
    // Inputs are counted from the oldest in the state.
    auto input = [&](int64_t i) { return ring + i % kernel_size * padded; };

    for (int64_t i = 0; i < kernel_size; i++)
      widen(filters_.dtype, filters_.at(i, head), head_dim, filters + i * padded);
    std::fill_n(ring, kernel_size * padded, 0.0f);
    if (segment.read_slot != kNoSlot)
      for (int64_t i = 0; i < history; i++)
        widen(ATOM_FLOAT32, conv_state_.at(segment.read_slot, i, head), head_dim, input(i));

    for (int64_t t = 0; t < segment.num_tokens; t++) {
      char* x = x_.at(segment.first_token + t, head);
      widen(x_.dtype, x, head_dim, input(t + history));
      std::fill_n(out, padded, 0.0f);
      for (int64_t i = 0; i < kernel_size; i++) {
        const float* row = input(t + i);
        for (int64_t c = 0; c < padded; c += kLanes)
          store(out + c, load(out + c) + load(row + c) * load(filters + i * padded + c));
      }
      for (int64_t c = 0; c < padded; c += kLanes) store(out + c, load(out + c) * sigmoid(load(out + c)));
      narrow(out, head_dim, x_.dtype, x);
    }

    if (segment.write_slot != kNoSlot)
      for (int64_t i = 0; i < history; i++)
        narrow(input(segment.num_tokens + i), head_dim, ATOM_FLOAT32, conv_state_.at(segment.write_slot, i, head));
  }

  Tensor x_, filters_, conv_state_;
  Segments segments_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_causal_conv(AtomTensor x, AtomTensor filters, AtomTensor conv_state, AtomTensor segments) {
  return atom::create<atom::CausalConv>(x, filters, conv_state, segments);
}
