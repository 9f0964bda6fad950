// Stores a step's keys, values or latents at their slots of a paged cache.
#include "attention/cached_rows.h"
#include "runtime/op.h"

namespace atom {
namespace {

class WriteCache final : public FusingOp {
 public:
  WriteCache(const Tensor& cache, const Tensor& rows, AtomObject* plan)
      : cache_(cache), rows_(rows), plan_(object_as<AttentionPlan>(plan)), ratio_(compress_ratio(cache, plan_)) {
    cache.expect_cache("cache", {kAny, kAny, kAny, kAny});
    rows.expect_floats("rows", {kAny, cache.shape[2], cache.width()});
    require(rows.dtype == cache.dtype || cache.dtype == ATOM_FLOAT8, "rows must have the dtype of the cache");
  }

  void run(Team& team) const override {
    plan_.check_fits(rows_.shape[0], cache_);
    team.defer({.num_rows = rows_.shape[0],
                .row_size = rows_.shape[1] * rows_.width(),
                .tensors = {&rows_},
                .body = [this](int64_t first, int64_t end) {
                  for (int64_t token = first; token < end; token++) write_token(token);
                }});
  }

 private:
  void write_token(int64_t token) const {
    const int64_t slot = plan_.slots[token];
    const bool ends_a_block = (slot + 1) % ratio_ == 0;
    if (slot < 0 || !ends_a_block) return;
    const int64_t page = slot / plan_.page_size;
    const int64_t row = slot % plan_.page_size / ratio_;
    for (int64_t head = 0; head < rows_.shape[1]; head++) copy_row(rows_.at(token, head), cache_.at(page, row, head));
  }

  void copy_row(const char* from, char* to) const {
    if (rows_.dtype == cache_.dtype) {
      std::memcpy(to, from, rows_.width() * rows_.item_size);
      return;
    }
    Scratch scratch;
    float* wide = scratch.floats(rows_.width());
    widen(rows_.dtype, from, rows_.width(), wide);
    narrow(wide, rows_.width(), cache_.dtype, to);
  }

  Tensor cache_, rows_;
  const AttentionPlan& plan_;
  int64_t ratio_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_write_cache(AtomTensor cache, AtomTensor rows, AtomObject* plan) {
  return atom::create<atom::WriteCache>(cache, rows, plan);
}
