// LoRA (Hu et al., 2021): adds to each token's outputs the low-rank update of its own LoRA.
//
// One phase projects groups of tokens down to their latents, and another adds what those give.
#include <vector>

#include "matmul/matmul.h"
#include "matmul/transposed.h"
#include "runtime/op.h"

namespace atom {
namespace {

constexpr int64_t kTokensPerGroup = 4 * kDotInputs;
// Of an item of the second phase. One token reads long runs of the rows in place, and more share a copy in L1.
constexpr int64_t kColumnsForOneToken = 1024;
constexpr int64_t kColumnsForMore = 512;

Matrix plain_matrix(const AtomTensor& weight) {
  AtomMatrix stored{};
  stored.weight = weight;
  stored.encoding.number_format = ATOM_NUMBER_PLAIN;
  return stored;
}

template <class T>
void add_to(T* row, const float* addends, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(row + i, load(row + i) + load(addends + i));
  if (i < count) store_first(row + i, load_first(row + i, count - i) + load(addends + i), count - i);
}

struct LowRank {
  explicit LowRank(const AtomLowRank& given)
      : down(plain_matrix(given.down)),
        up(plain_matrix(given.up)),
        scale(given.scale),
        lora(given.lora),
        first_output(given.first_output) {}

  int64_t rank() const { return down.rows(); }

  Matrix down, up;
  float scale;
  int64_t lora, first_output;
};

class AddLowRank final : public Op {
 public:
  AddLowRank(const Tensor& out, const Tensor& x, const Tensor& token_loras, const AtomLowRank* updates,
             int64_t num_updates)
      : out_(out), x_(x), token_loras_(token_loras), updates_(updates, updates + num_updates) {
    x.expect_floats("x", {kAny, kAny});
    out.expect_floats("out", {x.shape[0], kAny});
    token_loras.expect_integers("token_loras", {x.shape[0]});
    for (size_t i = 0; i < updates_.size(); i++) check(i);
  }

  void run(Team& team) const override {
    Scratch scratch;
    const std::vector<Group> groups = group_tokens(scratch);
    if (groups.empty()) return;
    const int64_t parts_per_group = ceil_div(2 * team.size(), groups.size());
    std::vector<Item> downs;
    std::vector<Item> ups;
    for (const Group& group : groups) {
      const LowRank& update = *group.update;
      cut(group, update.rank(), round_up(ceil_div(update.rank(), parts_per_group), kDotRows), downs);
      cut(group, update.up.columns, group.num_tokens == 1 ? kColumnsForOneToken : kColumnsForMore, ups);
    }
    team.account([&] { return account("LoRA, down", groups, &LowRank::down); });
    team.for_each(downs.size(), [&](int64_t index) { project_down(downs[index]); });
    team.account([&] { return account("LoRA, up", groups, &LowRank::up); });
    team.for_each(ups.size(), [&](int64_t index) { add_up(ups[index]); });
  }

 private:
  // Some tokens of one LoRA, and one of its updates.
  struct Group {
    const LowRank* update;
    float* latents;  // [tokens][rank]
    int64_t num_tokens = 0;
    int64_t tokens[kTokensPerGroup] = {};
  };

  // Some of a group's latents, or some of its outputs.
  struct Item {
    const Group& group;
    int64_t first, count;
  };

  void check(size_t index) const {
    const LowRank& update = updates_[index];
    update.down.weight.expect_floats("down", {kAny, x_.width()});
    update.up.weight.expect_floats("up", {update.rank(), kAny});
    require(update.down.weight.dtype == update.up.weight.dtype, "down and up must have the same dtype");
    const int64_t end = update.first_output + update.up.columns;
    require(update.first_output >= 0 && end <= out_.width(), "an update reaches past the ", out_.width(), " outputs");
    for (const LowRank& other : std::span(updates_).first(index))
      require(other.lora != update.lora || other.first_output >= end ||
                  other.first_output + other.up.columns <= update.first_output,
              "two updates of one LoRA share outputs");
  }

  std::vector<Group> group_tokens(Scratch& scratch) const {
    std::vector<Group> groups;
    for (const LowRank& update : updates_)
      for (int64_t token = 0; token < x_.shape[0]; token++) {
        if (token_loras_.integer(token) != update.lora) continue;
        if (groups.empty() || groups.back().update != &update || groups.back().num_tokens == kTokensPerGroup)
          groups.push_back({.update = &update, .latents = scratch.floats(kTokensPerGroup * update.rank())});
        groups.back().tokens[groups.back().num_tokens++] = token;
      }
    return groups;
  }

  static void cut(const Group& group, int64_t total, int64_t per_item, std::vector<Item>& items) {
    for (int64_t first = 0; first < total; first += per_item)
      items.push_back({.group = group, .first = first, .count = std::min(per_item, total - first)});
  }

  static Account account(const char* name, std::span<const Group> groups, Matrix LowRank::* factor) {
    Account account{.name = name};
    const LowRank* counted = nullptr;
    for (const Group& group : groups)
      if (std::exchange(counted, group.update) != group.update) account.bytes += (group.update->*factor).total_bytes();
    return account;
  }

  void project_down(const Item& item) const {
    const Group& group = item.group;
    const LowRank& update = *group.update;
    const Microkernel& kernel =
        choose_microkernel({.matrix = update.down, .x_dtype = x_.dtype, .num_tokens = group.num_tokens});
    Scratch scratch;
    const Activations x(kernel.format, group.num_tokens, update.down, scratch);
    x.pack_all(x_.dtype, [&](int64_t i) { return x_.at(group.tokens[i]); });
    const Results results(group.num_tokens, item.count, scratch);
    multiply(kernel, {.matrix = update.down, .first_row = item.first, .num_rows = item.count, .x = x, .out = results});
    for (int64_t i = 0; i < group.num_tokens; i++)
      for (int64_t r = 0; r < item.count; r++)
        group.latents[i * update.rank() + item.first + r] = results.row(i)[r] * update.scale;
  }

  void add_up(const Item& item) const {
    const Group& group = item.group;
    const LowRank& update = *group.update;
    const int64_t stride = padded_stride(item.count);
    Scratch scratch;
    float* sums = scratch.floats(group.num_tokens * stride);
    multiply_transposed({.matrix = update.up,
                         .first_row = 0,
                         .num_rows = update.rank(),
                         .columns = {.first = item.first, .count = item.count},
                         .num_tokens = group.num_tokens,
                         .x = group.latents,
                         .x_stride = update.rank(),
                         .out = sums,
                         .out_stride = stride});
    with_float_type(out_.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < group.num_tokens; i++)
        add_to(reinterpret_cast<T*>(out_.at(group.tokens[i], update.first_output + item.first)), sums + i * stride,
               item.count);
    });
  }

  Tensor out_, x_, token_loras_;
  std::vector<LowRank> updates_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_add_low_rank(AtomTensor out, AtomTensor x, AtomTensor token_loras, const AtomLowRank* updates,
                              int64_t num_updates) {
  return atom::create<atom::AddLowRank>(out, x, token_loras, updates, num_updates);
}
