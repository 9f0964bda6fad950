// Plans the attention of only some tokens of a planned step, whose keys and values are already in the cache.
#include "attention/latent_plan.h"
#include "runtime/op.h"

namespace atom {
namespace {

class NarrowPlan final : public Op {
 public:
  NarrowPlan(AtomObject* out, AtomObject* plan, const Tensor& wanted)
      : out_(object_as<AttentionPlan>(out)),
        plan_(object_as<AttentionPlan>(plan)),
        latent_(dynamic_cast<const LatentPlan*>(plan)),
        wanted_(wanted) {
    wanted.expect_integers("wanted", {kAny});
    require(&out_ != &plan_, "a plan cannot be narrowed in place");
    require(out_.page_size == plan_.page_size && out_.window == plan_.window && out_.chunked == plan_.chunked,
            "the two plans must have the same pages and window");
  }

  void run(Team&) const override {
    const std::vector<Request> requests = list_requests();
    const int64_t num_pages = ceil_div(plan_.max_context, plan_.page_size);
    std::vector<int64_t> query_starts{0};
    std::vector<int64_t> context_lens, prompt_lens;
    std::vector<int64_t> pages(requests.size() * num_pages);
    for (const Request& request : requests) {
      const int64_t context = request.position + request.num_tokens;
      int64_t* row = &pages[context_lens.size() * num_pages];
      for (int64_t i = plan_.first_key(request.position) / plan_.page_size; i * plan_.page_size < context; i++)
        row[i] = plan_.pages[request.page_origin + i];
      query_starts.push_back(query_starts.back() + request.num_tokens);
      context_lens.push_back(context);
      prompt_lens.push_back(request.is_expanded ? context : 0);
    }
    const Tensor page_table = AtomTensor{.data = reinterpret_cast<char*>(pages.data()),
                                         .dtype = ATOM_INT64,
                                         .item_size = sizeof(int64_t),
                                         .rank = 2,
                                         .shape = {std::ssize(requests), num_pages},
                                         .stride = {num_pages, 1}};
    std::vector<int64_t> no_slots(wanted_.shape[0], -1);
    out_.update(view_of(query_starts), view_of(context_lens), page_table, view_of(no_slots), /*image_spans=*/{},
                view_of(prompt_lens));
  }

 private:
  // Wanted tokens that follow each other in one context, and take the same form of MLA.
  struct Request {
    int64_t page_origin, position, num_tokens;
    bool is_expanded;

    bool goes_on_with(const Request& next) const {
      return next.page_origin == page_origin && next.position == position + num_tokens &&
             next.is_expanded == is_expanded;
    }
  };

  std::vector<Request> list_requests() const {
    std::vector<Request> requests;
    for (int64_t i = 0; i < wanted_.shape[0]; i++) {
      const int64_t token = wanted_.integer(i);
      require(token >= 0 && token < std::ssize(plan_.places), "token ", token, " is not one of the plan's ",
              plan_.places.size());
      const Request own{.page_origin = plan_.places[token].page_origin,
                        .position = plan_.places[token].position,
                        .num_tokens = 1,
                        .is_expanded = latent_ && !std::ranges::binary_search(latent_->absorbed_tokens, token)};
      if (!requests.empty() && requests.back().goes_on_with(own)) requests.back().num_tokens++;
      else requests.push_back(own);
    }
    return requests;
  }

  AttentionPlan& out_;
  const AttentionPlan& plan_;
  const LatentPlan* latent_;  // the same, if it is one
  Tensor wanted_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_narrow_plan(AtomObject* out, AtomObject* plan, AtomTensor wanted) {
  return atom::create<atom::NarrowPlan>(out, plan, wanted);
}
