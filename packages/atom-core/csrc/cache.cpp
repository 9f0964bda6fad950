#include "rows.h"

namespace atom {

class WriteCache final : public Op {
 public:
  WriteCache(const Tensor& cache, const Tensor& rows, const AttentionPlan* plan)
      : cache_(cache), rows_(rows), plan_(*plan), ratio_(tokens_per_row(cache, *plan)) {
    cache.expect_floats("cache", {kAny, kAny, kAny, kAny});
    rows.expect_floats("rows", {kAny, cache.shape[2], cache.width()});
    require(rows.dtype == cache.dtype, "rows must have the dtype of the cache");
  }

  void run(Team& team) const override {
    plan_.check_fits(rows_.shape[0], cache_);
    team.for_each_row(rows_.shape[0], [&](int64_t token) {
      const int64_t slot = plan_.slots[token];
      if (slot < 0 || (slot + 1) % ratio_) return;
      for (int64_t head = 0; head < rows_.shape[1]; head++)
        std::memcpy(cache_.at(slot / plan_.page_size, slot % plan_.page_size / ratio_, head), rows_.at(token, head),
                    rows_.width() * rows_.item_size);
    });
  }

 private:
  Tensor cache_, rows_;
  const AttentionPlan& plan_;
  int64_t ratio_;
};

extern "C" Object* atom_write_cache(const Tensor& cache, const Tensor& rows, const AttentionPlan* plan) {
  return create<WriteCache>(cache, rows, plan);
}

}  // namespace atom
