// MLA's expanded form, for long chunks of a prompt. One head's keys and values never leave the thread that makes them.
#include "attention/latent.h"
#include "attention/online_softmax.h"

namespace atom {
namespace {

constexpr int64_t kChunkKeys = 4 * kBlockKeys;  // context expanded at a time
constexpr int64_t kRowsPerSoftmax = 96;

// One head's work on one piece of the plan.
class ExpandedHead : LatentAttention {
 public:
  ExpandedHead(const LatentAttention& mla, const AttentionPlan::Piece& piece, int64_t head, Scratch& scratch)
      : LatentAttention(mla),
        piece_(piece),
        head_(head),
        key_stride_(padded_stride(queries.width() + kLanes)),
        value_stride_(padded_stride(shape.v_head_dim)),
        keys_(scratch.floats(kChunkKeys * key_stride_)),
        values_(scratch.floats(kChunkKeys * value_stride_)) {
    for (int64_t first = 0; first < piece.num_tokens; first += kRowsPerSoftmax) start_softmax(first, scratch);
  }

  void run() {
    for (int64_t first_key = 0; first_key < piece_.key_end; first_key += kChunkKeys) {
      const int64_t num_keys = std::min(kChunkKeys, piece_.key_end - first_key);
      expand(first_key, num_keys);
      attend(first_key, num_keys);
    }
    for (OnlineSoftmax& softmax : softmaxes_) softmax.finish();
    for (int64_t i = 0; i < piece_.num_tokens; i++) {
      const RowResult result = softmaxes_[i / kRowsPerSoftmax].result(i % kRowsPerSoftmax);
      result.write_normalized(out.dtype, out.at(piece_.first_token + i, head_));
    }
  }

 private:
  void start_softmax(int64_t first, Scratch& scratch) {
    const OnlineSoftmax::Shape rows{.num_rows = std::min(kRowsPerSoftmax, piece_.num_tokens - first),
                                    .group_size = 1,
                                    .position = piece_.position + first,
                                    .window = 0,
                                    .head_dim = queries.width(),
                                    .v_head_dim = shape.v_head_dim};
    OnlineSoftmax& softmax = softmaxes_.emplace_back(rows, scratch);
    for (int64_t row = 0; row < rows.num_rows; row++)
      widen(queries.dtype, queries.at(piece_.first_token + first + row, head_), queries.width(), softmax.query(row));
    softmax.start(scale);
  }

  void expand(int64_t first_key, int64_t num_keys) {
    const char* latents[kChunkKeys];
    plan.for_each_key(piece_, first_key, num_keys,
                      [&](int64_t i, int64_t page, int64_t offset) { latents[i] = cache.at(page, offset); });
    Scratch scratch;
    // Matmuls take no FP8.
    const DType dtype = cache.dtype == ATOM_FLOAT8 ? ATOM_FLOAT32 : cache.dtype;
    if (dtype != cache.dtype)
      for (const char*& latent : std::span(latents, num_keys)) {
        float* wide = scratch.floats(cache.width());
        widen(cache.dtype, latent, cache.width(), wide);
        latent = reinterpret_cast<const char*>(wide);
      }
    const Microkernel& kernel = choose_microkernel({.matrix = kv_b_proj, .x_dtype = dtype, .num_tokens = num_keys});
    const Activations x(kernel.format, num_keys, shape.kv_lora_rank, scratch);
    x.pack_all(dtype, [&](int64_t i) { return latents[i]; });

    auto into = [](float* rows, int64_t stride) {
      return [=](int64_t i, int64_t channel) { return reinterpret_cast<char*>(rows + i * stride + channel); };
    };
    project(kernel, x, first_key_row(head_), shape.qk_nope_head_dim, ATOM_FLOAT32, into(keys_, key_stride_));
    project(kernel, x, first_value_row(head_), shape.v_head_dim, ATOM_FLOAT32, into(values_, value_stride_));
    for (int64_t i = 0; i < num_keys; i++) {
      float* key = keys_ + i * key_stride_;
      const char* rope_part = latents[i] + shape.kv_lora_rank * float_size(dtype);
      widen(dtype, rope_part, shape.qk_rope_head_dim, key + shape.qk_nope_head_dim);
      store(key + queries.width(), Vec{});
      if (shape.v_head_dim % kLanes) store(values_ + i * value_stride_ + shape.v_head_dim, Vec{});
    }
  }

  void attend(int64_t first_key, int64_t num_keys) {
    Lookahead nothing;
    int64_t key_end = piece_.position;
    for (OnlineSoftmax& softmax : softmaxes_) {
      key_end += kRowsPerSoftmax;
      for (int64_t i = 0; i < num_keys && first_key + i < key_end; i += kBlockKeys)
        softmax.add_block({.keys = keys_ + i * key_stride_,
                           .values = values_ + i * value_stride_,
                           .key_stride = key_stride_,
                           .value_stride = value_stride_,
                           .first_key = first_key + i,
                           .num_keys = std::min(kBlockKeys, num_keys - i)},
                          nothing);
    }
  }

  const AttentionPlan::Piece& piece_;
  int64_t head_;
  int64_t key_stride_, value_stride_;
  float *keys_, *values_;  // of one chunk
  std::vector<OnlineSoftmax> softmaxes_;
};

}  // namespace

void LatentAttention::run_expanded(Team& team) const {
  const int64_t num_pieces = plan.expanded_pieces.size();
  team.for_each(num_pieces * shape.num_heads, [&](int64_t item) {
    Scratch scratch;
    ExpandedHead(*this, plan.expanded_pieces[item % num_pieces], item / num_pieces, scratch).run();
  });
}

}  // namespace atom
