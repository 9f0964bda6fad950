// Plans a step of generated tokens, as an op, so that a replay needs no Python before it.
#include "attention/plan.h"
#include "runtime/op.h"

namespace atom {
namespace {

class PlanDecode : public Op {
 public:
  PlanDecode(const Tensor& lengths, const Tensor& page_table, int64_t page_size)
      : lengths_(lengths), page_table_(page_table), page_size_(page_size) {
    lengths.expect_integers("lengths", {kAny});
    page_table.expect_integers("page_table", {num_tokens(), kAny});
    require(page_size > 0, "the page size must be positive");
  }

 protected:
  int64_t num_tokens() const { return lengths_.shape[0]; }
  int64_t position_of(int64_t token) const { return lengths_.integer(token) - 1; }

  int64_t page_of(int64_t request, int64_t position) const {
    require(position >= 0 && position / page_size_ < page_table_.width(), "request ", request,
            " has no page for position ", position);
    return page_table_.integer(request, position / page_size_);
  }

  Tensor lengths_, page_table_;
  int64_t page_size_;
};

class PlanAttention final : public PlanDecode {
 public:
  PlanAttention(AtomObject* plan, const Tensor& lengths, const Tensor& query_starts, const Tensor& page_table,
                int64_t page_size)
      : PlanDecode(lengths, page_table, page_size), plan_(object_as<AttentionPlan>(plan)), query_starts_(query_starts) {
    query_starts.expect_integers("query_starts", {num_tokens() + 1});
    require(page_size == plan_.page_size, "the plan is for pages of ", plan_.page_size, " tokens");
  }

  void run(Team&) const override {
    std::vector<int64_t> context_lens(num_tokens());
    std::vector<int64_t> prompt_lens(num_tokens());
    std::vector<int64_t> slots;
    for (int64_t request = 0; request < num_tokens(); request++)
      for (int64_t token = slots.size(); token < std::min(query_starts_.integer(request + 1), num_tokens()); token++) {
        const int64_t position = position_of(token);
        slots.push_back(page_of(request, position) * page_size_ + position % page_size_);
        context_lens[request] = position + 1;
      }
    plan_.update(query_starts_, view_of(context_lens), page_table_, view_of(slots), /*image_spans=*/{},
                 view_of(prompt_lens));
  }

 private:
  AttentionPlan& plan_;
  Tensor query_starts_;
};

// `segments` has the columns of runtime/state.py.
class PlanState final : public PlanDecode {
 public:
  PlanState(const Tensor& segments, const Tensor& lengths, const Tensor& page_table, int64_t page_size)
      : PlanDecode(lengths, page_table, page_size), segments_(segments) {
    segments.expect_integers("segments", {kAny, 4});
    require(segments.dtype == ATOM_INT64 && segments.shape[0] >= num_tokens(),
            "segments must be int64, with a row for each request");
  }

  void run(Team&) const override {
    constexpr int64_t kNoSlot = -1;
    int64_t row = 0;
    for (; row < num_tokens(); row++) {
      const int64_t position = position_of(row);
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

AtomObject* atom_plan_decode(AtomObject* plan, AtomTensor lengths, AtomTensor query_starts, AtomTensor page_table,
                             int64_t page_size) {
  return atom::create<atom::PlanAttention>(plan, lengths, query_starts, page_table, page_size);
}

AtomObject* atom_plan_state(AtomTensor segments, AtomTensor lengths, AtomTensor page_table, int64_t page_size) {
  return atom::create<atom::PlanState>(segments, lengths, page_table, page_size);
}
