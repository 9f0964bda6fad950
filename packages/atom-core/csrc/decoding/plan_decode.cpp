// Plans a step of one token for each request, as an op, so that a replay needs no Python before it.
#include <numeric>

#include "attention/plan.h"
#include "runtime/op.h"

namespace atom {
namespace {

Tensor view_of(std::vector<int64_t>& values) {
  return AtomTensor{.data = reinterpret_cast<char*>(values.data()),
                    .dtype = ATOM_INT64,
                    .item_size = sizeof(int64_t),
                    .rank = 1,
                    .shape = {int64_t(values.size())},
                    .stride = {1}};
}

class PlanDecode : public Op {
 public:
  PlanDecode(const Tensor& context_lens, const Tensor& page_table, int64_t page_size)
      : context_lens_(context_lens), page_table_(page_table), page_size_(page_size) {
    context_lens.expect_integers("context_lens", {kAny});
    page_table.expect_integers("page_table", {num_requests(), kAny});
    require(page_size > 0, "the page size must be positive");
  }

 protected:
  int64_t num_requests() const { return context_lens_.shape[0]; }
  int64_t newest_position(int64_t request) const { return context_lens_.integer(request) - 1; }

  int64_t page_of(int64_t request, int64_t position) const {
    require(position >= 0 && position / page_size_ < page_table_.width(), "request ", request,
            " has no page for position ", position);
    return page_table_.integer(request, position / page_size_);
  }

  Tensor context_lens_, page_table_;
  int64_t page_size_;
};

class PlanAttention final : public PlanDecode {
 public:
  PlanAttention(AtomObject* plan, const Tensor& context_lens, const Tensor& page_table, int64_t page_size)
      : PlanDecode(context_lens, page_table, page_size), plan_(object_as<AttentionPlan>(plan)) {
    require(page_size == plan_.page_size, "the plan is for pages of ", plan_.page_size, " tokens");
  }

  void run(Team&) const override {
    std::vector<int64_t> query_starts(num_requests() + 1);
    std::iota(query_starts.begin(), query_starts.end(), 0);
    std::vector<int64_t> slots(num_requests());
    for (int64_t request = 0; request < num_requests(); request++) {
      const int64_t position = newest_position(request);
      slots[request] = page_of(request, position) * page_size_ + position % page_size_;
    }
    plan_.update(view_of(query_starts), context_lens_, page_table_, view_of(slots), /*image_spans=*/{}, /*prompt_lens=*/{});
  }

 private:
  AttentionPlan& plan_;
};

// `segments` has the columns of runtime/state.py.
class PlanState final : public PlanDecode {
 public:
  PlanState(const Tensor& segments, const Tensor& context_lens, const Tensor& page_table, int64_t page_size)
      : PlanDecode(context_lens, page_table, page_size), segments_(segments) {
    segments.expect_integers("segments", {kAny, 4});
    require(segments.dtype == ATOM_INT64 && segments.shape[0] >= num_requests(),
            "segments must be int64, with a row for each request");
  }

  void run(Team&) const override {
    constexpr int64_t kNoSlot = -1;
    int64_t row = 0;
    for (; row < num_requests(); row++) {
      const int64_t position = newest_position(row);
      fill(row, {row, 1, position > 0 ? page_of(row, position - 1) : kNoSlot, page_of(row, position)});
    }
    for (; row < segments_.shape[0] && segments_.integer(row, 1) != 0; row++) fill(row, {0, 0, 0, 0});
  }

 private:
  void fill(int64_t row, const int64_t (&columns)[4]) const {
    for (int64_t column = 0; column < 4; column++) write(segments_.at(row, column), columns[column]);
  }

  Tensor segments_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_plan_decode(AtomObject* plan, AtomTensor context_lens, AtomTensor page_table, int64_t page_size) {
  return atom::create<atom::PlanAttention>(plan, context_lens, page_table, page_size);
}

AtomObject* atom_plan_state(AtomTensor segments, AtomTensor context_lens, AtomTensor page_table, int64_t page_size) {
  return atom::create<atom::PlanState>(segments, context_lens, page_table, page_size);
}
