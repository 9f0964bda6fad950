#include "attention/latent.h"

#include "attention/paged.h"

namespace atom {
namespace {

class LatentAttentionOp final : public FusingOp {
 public:
  LatentAttentionOp(const Tensor& out, const Tensor& queries, const Tensor& cache, const Matrix& kv_b_proj,
                    AtomObject* plan, float scale, const Tensor& topk_indices)
      : mla_{.out = out,
             .queries = queries,
             .cache = cache,
             .topk_indices = topk_indices,
             .kv_b_proj = kv_b_proj,
             .plan = object_as<LatentPlan>(plan),
             .shape = object_as<LatentPlan>(plan).shape,
             .scale = scale} {
    const AtomLatentShape& shape = mla_.shape;
    queries.expect_floats("queries", {kAny, shape.num_heads, shape.qk_nope_head_dim + shape.qk_rope_head_dim});
    out.expect_floats("out", {queries.shape[0], shape.num_heads, shape.v_head_dim});
    cache.expect_cache("cache", {kAny, mla_.plan.page_size, 1, shape.kv_lora_rank + shape.qk_rope_head_dim});
    require(!kv_b_proj.bias && !kv_b_proj.order, "kv_b_proj takes no bias and no order");
    // The absorbed form reads the rows, repacked or not. Strips serve only if no strip spans two heads.
    kv_b_proj.check_rows("kv_b_proj", mla_.first_key_row(shape.num_heads), shape.kv_lora_rank);
    kv_b_proj.check("kv_b_proj", kAny, shape.kv_lora_rank);
    if (shape.qk_nope_head_dim % kStripRows || shape.v_head_dim % kStripRows) mla_.kv_b_proj.packed = {};
    require(bool(topk_indices) == (mla_.plan.index_topk > 0), "topk_indices and a sparse plan go together");
    if (topk_indices) cache.expect_floats("a sparse cache", {kAny, kAny, kAny, kAny});
    if (topk_indices) topk_indices.expect_integers("topk_indices", {queries.shape[0], mla_.plan.index_topk});
  }

  void run(Team& team) const override {
    mla_.plan.check_fits(mla_.queries.shape[0], mla_.cache);
    mla_.run_absorbed(team);
    mla_.run_expanded(team);
    clear_padding(mla_.out, mla_.plan);
  }

 private:
  LatentAttention mla_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_latent_attention(AtomTensor out, AtomTensor queries, AtomTensor cache, AtomMatrix kv_b_proj,
                                  AtomObject* plan, float scale, AtomTensor topk_indices) {
  return atom::create<atom::LatentAttentionOp>(out, queries, cache, kv_b_proj, plan, scale, topk_indices);
}
