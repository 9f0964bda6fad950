// MLA's expanded form, for the tokens of a prompt. One head's keys and values never leave the thread that makes them.
#include "attention/latent.h"
#include "attention/softmax.h"

namespace atom {
namespace {

constexpr int64_t kChunkKeys = 3 * kBlockKeys;  // context expanded at a time
constexpr int64_t kRowsPerSoftmax = 384;

// One head's work on one run of the plan.
class ExpandedHead : LatentAttention {
 public:
  ExpandedHead(const LatentAttention& mla, const AttentionPlan::Run& run, int64_t head, Scratch& scratch)
      : LatentAttention(mla),
        run_(run),
        head_(head),
        dtype_(may_round() ? ATOM_BFLOAT16 : ATOM_FLOAT32),
        row_bytes_(padded_stride(queries.width() + shape.v_head_dim) * float_size(dtype_)),
        expanded_(scratch.take<char>(kChunkKeys * row_bytes_)) {
    for (int64_t first = 0; first < run.num_tokens; first += kRowsPerSoftmax) start_softmax(first, scratch);
  }

  void run() {
    const int64_t context = run_.position + run_.num_tokens;
    for (int64_t first_key = 0; first_key < context; first_key += kChunkKeys) {
      const KeyRange keys{.begin = first_key, .end = std::min(first_key + kChunkKeys, context)};
      expand(keys);
      attend(keys);
    }
    for (Softmax& softmax : softmaxes_) softmax.finish();
    for (int64_t i = 0; i < run_.num_tokens; i++) {
      const RowResult result = softmaxes_[i / kRowsPerSoftmax].result(i % kRowsPerSoftmax);
      result.write_normalized(out.dtype, out.at(run_.first_token + i, head_));
    }
  }

 private:
  // A channel of a key of the chunk. Its value's follow its own.
  char* expanded(int64_t key, int64_t channel) const {
    return expanded_ + key * row_bytes_ + channel * float_size(dtype_);
  }

  void start_softmax(int64_t first, Scratch& scratch) {
    const AttentionPlan::Run rows = run_.after(first, kRowsPerSoftmax);
    const Softmax::Shape softmax_shape{.num_rows = rows.num_tokens,
                                       .num_blocks = ceil_div(rows.position + rows.num_tokens, kBlockKeys),
                                       .head_dim = queries.width(),
                                       .v_head_dim = shape.v_head_dim,
                                       .cache_dtype = dtype_,
                                       .may_round = may_round(),
                                       .scale = scale};
    Softmax& softmax = softmaxes_.emplace_back(softmax_shape, scratch);
    for (int64_t row = 0; row < rows.num_tokens; row++)
      softmax.set_row(row, queries.dtype, queries.at(rows.first_token + row, head_), {0, rows.position + row + 1});
  }

  void expand(KeyRange keys) {
    const int64_t num_keys = keys.end - keys.begin;
    const char* latents[kChunkKeys];
    plan.for_each_key(run_.page_origin, keys.begin, num_keys,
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

    project(kernel, x, first_key_row(head_), shape.qk_nope_head_dim, dtype_,
            [&](int64_t i, int64_t channel) { return expanded(i, channel); });
    project(kernel, x, first_value_row(head_), shape.v_head_dim, dtype_,
            [&](int64_t i, int64_t channel) { return expanded(i, queries.width() + channel); });
    float* rope_part = scratch.floats(shape.qk_rope_head_dim);
    for (int64_t i = 0; i < num_keys; i++) {
      widen(dtype, latents[i] + shape.kv_lora_rank * float_size(dtype), shape.qk_rope_head_dim, rope_part);
      narrow(rope_part, shape.qk_rope_head_dim, dtype_, expanded(i, shape.qk_nope_head_dim));
    }
  }

  void attend(KeyRange keys) {
    int64_t last_seen = run_.position;
    for (Softmax& softmax : softmaxes_) {
      last_seen += kRowsPerSoftmax;
      softmax.add_keys({.begin = keys.begin, .end = std::min(keys.end, last_seen)}, [&](KeyBlock& block) {
        for (int64_t i = 0; i < block.held.end; i++) {
          const int64_t key = block.index * kBlockKeys + i - keys.begin;
          block.keys[i] = expanded(key, 0);
          block.values[i] = expanded(key, queries.width());
        }
      });
    }
  }

  const AttentionPlan::Run& run_;
  int64_t head_;
  DType dtype_;
  int64_t row_bytes_;
  char* expanded_;  // the keys and values of one chunk
  std::vector<Softmax> softmaxes_;
};

}  // namespace

void LatentAttention::run_expanded(Team& team) const {
  const int64_t num_runs = plan.expanded_runs.size();
  team.for_each(num_runs * shape.num_heads, [&](int64_t item) {
    Scratch scratch;
    ExpandedHead(*this, plan.expanded_runs[item % num_runs], item / num_runs, scratch).run();
  });
}

}  // namespace atom
