// MLA's absorbed form. A head's score is q . (W_k latent), which is also (q W_k) . latent, so every head attends to the
// cached latents themselves, as in MQA. W_v is applied to the result.
#include "attention/latent.h"
#include "attention/paged.h"
#include "attention/sparse.h"
#include "matmul/transposed.h"

namespace atom {
namespace {

constexpr int64_t kTokensPerItem = 128;
constexpr int64_t kChannelUnit = 32;  // whole strips, and whole cache lines of weights

// Some of the plan's absorbed tokens, taken through all three steps.
class AbsorbedPass : LatentAttention {
 public:
  AbsorbedPass(const LatentAttention& mla, const int64_t* tokens, int64_t num_tokens, Scratch& scratch)
      : LatentAttention(mla),
        tokens_(tokens),
        num_tokens_(num_tokens),
        stride_(padded_stride(cache.width())),
        latents_(scratch.floats(shape.num_heads * num_tokens * stride_)) {}

  void run(Team& team) const {
    team.account(
        [&] { return Account{"MLA, queries", share_of(kv_b_proj.row_major_bytes(), shape.qk_nope_head_dim)}; });
    for_each_head(team, shape.kv_lora_rank, &AbsorbedPass::absorb_queries);
    const PagedAttention dense{.out = latents_as(result_dtype(), shape.kv_lora_rank),
                               .queries = latents_as(ATOM_FLOAT32, cache.width()),
                               .keys = cache,
                               .values = cache.first_channels(shape.kv_lora_rank),
                               .sinks = {},
                               .plan = plan,
                               .may_round = may_round(),
                               .scale = scale};
    if (topk_indices) attend_to_chosen(team, dense);
    else dense.run(team);
    team.account([&] { return Account{"MLA, values", share_of(kv_b_proj.total_bytes(), shape.v_head_dim)}; });
    for_each_head(team, shape.v_head_dim, &AbsorbedPass::project_values);
  }

 private:
  using Step = void (AbsorbedPass::*)(int64_t head, int64_t first, int64_t count, Columns channels) const;

  // Of kv_b_proj's bytes, for this many rows of each head.
  int64_t share_of(int64_t bytes, int64_t rows) const {
    return bytes * rows / (shape.qk_nope_head_dim + shape.v_head_dim);
  }

  // A team that outnumbers the heads also divides each head's `width` output channels.
  void for_each_head(Team& team, int64_t width, Step step) const {
    const int64_t num_slices = ceil_div(num_tokens_, kTokensPerItem);
    const int64_t parts_wanted = ceil_div(team.size(), shape.num_heads * num_slices);
    const int64_t channels_per_item = round_up(ceil_div(width, parts_wanted), kChannelUnit);
    const int64_t num_parts = ceil_div(width, channels_per_item);
    team.for_each(shape.num_heads * num_slices * num_parts, [&](int64_t item) {
      const int64_t head = item / num_parts / num_slices;
      const int64_t first = item / num_parts % num_slices * kTokensPerItem;
      const int64_t channel = item % num_parts * channels_per_item;
      const Columns channels{.first = channel, .count = std::min(channels_per_item, width - channel)};
      (this->*step)(head, first, std::min(kTokensPerItem, num_tokens_ - first), channels);
    });
  }

  // A head's query in the latent space, and later its result there.
  float* latent(int64_t i, int64_t head) const { return latents_ + (head * num_tokens_ + i) * stride_; }

  Tensor latents_as(DType dtype, int64_t width) const {
    const int64_t stride = stride_ * sizeof(float) / float_size(dtype);
    return AtomTensor{.data = reinterpret_cast<char*>(latents_),
                      .dtype = dtype,
                      .item_size = float_size(dtype),
                      .rank = 3,
                      .shape = {num_tokens_, shape.num_heads, width},
                      .stride = {stride, num_tokens_ * stride, 1}};
  }

  // Of attention's results. Weights of bfloat16 are faster with inputs of the same.
  DType result_dtype() const {
    return may_round() && kv_b_proj.weight.dtype == ATOM_BFLOAT16 ? ATOM_BFLOAT16 : ATOM_FLOAT32;
  }

  void absorb_queries(int64_t head, int64_t first, int64_t count, Columns channels) const {
    const int64_t query_stride = padded_stride(queries.width());
    Scratch scratch;
    float* wide = scratch.floats(count * query_stride);
    for (int64_t i = 0; i < count; i++)
      widen(queries.dtype, queries.at(tokens_[first + i], head), queries.width(), wide + i * query_stride);
    multiply_transposed({.matrix = kv_b_proj,
                         .first_row = first_key_row(head),
                         .num_rows = shape.qk_nope_head_dim,
                         .columns = channels,
                         .num_tokens = count,
                         .x = wide,
                         .x_stride = query_stride,
                         .out = latent(first, head) + channels.first,
                         .out_stride = stride_});
    if (channels.first + channels.count < shape.kv_lora_rank) return;
    for (int64_t i = 0; i < count; i++) {
      const float* rope_part = wide + i * query_stride + shape.qk_nope_head_dim;
      std::copy_n(rope_part, shape.qk_rope_head_dim, latent(first + i, head) + shape.kv_lora_rank);
    }
  }

  void attend_to_chosen(Team& team, const PagedAttention& dense) const {
    const SparseAttention sparse{.indexed = CachedRows("cache", cache, plan, kAny),
                                 .topk_indices = topk_indices,
                                 .may_round = dense.may_round,
                                 .scale = scale};
    sparse.run(team, dense.out, dense.queries, num_tokens_, tokens_);
  }

  void project_values(int64_t head, int64_t first, int64_t count, Columns channels) const {
    const Microkernel& kernel =
        choose_microkernel({.matrix = kv_b_proj, .x_dtype = result_dtype(), .num_tokens = count});
    Scratch scratch;
    const Activations x(kernel.format, count, shape.kv_lora_rank, scratch);
    x.pack_all(result_dtype(), [&](int64_t i) { return latent(first + i, head); });
    project(kernel, x, first_value_row(head) + channels.first, channels.count, out.dtype,
            [&](int64_t i, int64_t channel) { return out.at(tokens_[first + i], head, channels.first + channel); });
  }

  const int64_t* tokens_;
  int64_t num_tokens_;
  int64_t stride_;
  float* latents_;  // [num_heads][num_tokens][stride]
};

}  // namespace

void LatentAttention::run_absorbed(Team& team) const {
  const int64_t num_tokens = plan.absorbed_tokens.size();
  // A sparse plan absorbs whole prompts, which would not fit at once.
  const int64_t tokens_per_pass = topk_indices ? kTokensPerItem : num_tokens;
  for (int64_t first = 0; first < num_tokens; first += tokens_per_pass) {
    Scratch scratch;
    AbsorbedPass(*this, &plan.absorbed_tokens[first], std::min(tokens_per_pass, num_tokens - first), scratch).run(team);
  }
}

}  // namespace atom
