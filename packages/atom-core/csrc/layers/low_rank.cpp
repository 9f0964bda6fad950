#include "layers/low_rank.h"

#include "matmul/matmul.h"

namespace atom {
namespace {

// Of an item of the second phase. One token reads long runs of the rows in place, and more share a copy in L1.
constexpr int64_t kColumnsForOneToken = 1024;
constexpr int64_t kColumnsForMore = 512;

Matrix first_matrix(Tensor factor) {
  require(factor.rank == 2 || factor.rank == 3, "a factor must be a matrix, or a stack of them");
  if (factor.rank == 3) {
    std::shift_left(factor.shape, factor.shape + 3, 1);
    std::shift_left(factor.stride, factor.stride + 3, 1);
    factor.rank = 2;
  }
  AtomMatrix stored{};
  stored.weight = factor;
  stored.encoding.number_format = ATOM_NUMBER_PLAIN;
  return stored;
}

// row[i] = updated(i, row[i]) a vector at a time. `updated` also gets the vector's length.
template <class T, class Updated>
ATOM_INLINE void update_row(T* row, int64_t count, Updated&& updated) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(row + i, updated(i, load(row + i), kLanes));
  if (i < count) store_first(row + i, updated(i, load_first(row + i, count - i), count - i), count - i);
}

// Some of a group's latents, or some of its outputs.
struct Item {
  const LoraGroup& group;
  int64_t first, count;
};

void cut(const LoraGroup& group, int64_t total, int64_t per_item, std::vector<Item>& items) {
  for (int64_t first = 0; first < total; first += per_item)
    items.push_back({.group = group, .first = first, .count = std::min(per_item, total - first)});
}

Account account(const char* name, std::span<const LoraGroup> groups, Factor LowRank::* factor) {
  Account account{.name = name};
  for (size_t i = 0; i < groups.size(); i++)
    if (i == 0 || groups[i].update != groups[i - 1].update || groups[i].expert != groups[i - 1].expert)
      account.bytes += (groups[i].update->*factor).first.total_bytes();
  return account;
}

void project_down(const Item& item, DType x_dtype) {
  const LoraGroup& group = item.group;
  const LowRank& update = *group.update;
  const Matrix down = update.down.of(group.expert);
  const Microkernel& kernel = choose_microkernel({.matrix = down, .x_dtype = x_dtype, .num_tokens = group.num_tokens});
  Scratch scratch;
  const Activations x(kernel.format, group.num_tokens, down, scratch);
  x.pack_all(x_dtype, [&](int64_t i) { return group.x[i]; });
  const Results results(group.num_tokens, item.count, scratch);
  multiply(kernel, {.matrix = down, .first_row = item.first, .num_rows = item.count, .x = x, .out = results});
  for (int64_t i = 0; i < group.num_tokens; i++)
    for (int64_t r = 0; r < item.count; r++)
      group.latents[i * update.rank() + item.first + r] = results.row(i)[r] * update.scale;
}

class AddLowRank final : public Op {
 public:
  AddLowRank(const Tensor& out, const Tensor& x, const Tensor& token_loras, const AtomLowRank* updates,
             int64_t num_updates)
      : out_(out), x_(x), token_loras_(token_loras) {
    x.expect_floats("x", {kAny, kAny});
    out.expect_floats("out", {x.shape[0], kAny});
    token_loras.expect_integers("token_loras", {x.shape[0]});
    updates_ = list_updates(updates, num_updates, out.width());
    for (const LowRank& update : updates_) update.check(x.width());
  }

  void run(Team& team) const override {
    Scratch scratch;
    const auto lora_at = [&](int64_t token) { return token_loras_.integer(token); };
    const auto x_at = [&](int64_t token) { return x_.at(token); };
    std::vector<LoraGroup> groups;
    for (const LowRank& update : updates_) add_groups(groups, update, 0, x_.shape[0], lora_at, x_at, scratch);
    if (groups.empty()) return;
    std::vector<Item> items;
    for (const LoraGroup& group : groups)
      cut(group, group.update->num_outputs(), group.num_tokens == 1 ? kColumnsForOneToken : kColumnsForMore, items);
    project_groups(team, groups, x_.dtype);
    team.account([&] { return account("LoRA, up", groups, &LowRank::up); });
    team.for_each(items.size(), [&](int64_t index) { add_up(items[index]); });
  }

 private:
  void add_up(const Item& item) const {
    const LoraGroup& group = item.group;
    group.add_up(0, group.num_tokens, {.first = item.first, .count = item.count}, out_.dtype,
                 [&](int64_t token) { return out_.at(token, group.update->first_output + item.first); });
  }

  Tensor out_, x_, token_loras_;
  std::vector<LowRank> updates_;
};

}  // namespace

Factor::Factor(const Tensor& given) : stored(given), first(first_matrix(given)) {}

Matrix Factor::of(int64_t expert) const {
  Matrix matrix = first;
  matrix.weight.data = stored.at(expert);
  return matrix;
}

LowRank::LowRank(const AtomLowRank& given)
    : down(given.down),
      up(given.up),
      gains(given.gains),
      offsets(given.offsets),
      scale(given.scale),
      lora(given.lora),
      first_output(given.first_output) {
  require(down.stored.dtype == up.stored.dtype, "down and up must have the same dtype");
  if (!gains && !offsets) return;
  gains.expect_floats("gains", {num_outputs()});
  offsets.expect_floats("offsets", {num_outputs()});
  require(gains.dtype == ATOM_FLOAT32 && offsets.dtype == ATOM_FLOAT32, "gains and offsets must be float32");
}

void LowRank::check(int64_t num_inputs, int64_t num_experts) const {
  if (num_experts == kAny) {
    down.stored.expect_floats("down", {rank(), num_inputs});
    up.stored.expect_floats("up", {rank(), kAny});
  } else {
    down.stored.expect_floats("down", {num_experts, rank(), num_inputs});
    up.stored.expect_floats("up", {num_experts, rank(), kAny});
  }
}

void LowRank::apply(const float* changes, Columns outputs, DType dtype, char* out) const {
  with_float_type(dtype, [&]<class T>(T) {
    T* row = reinterpret_cast<T*>(out);
    if (!gains)
      return update_row(row, outputs.count, [&](int64_t i, Vec sums, int64_t) { return sums + load(changes + i); });
    update_row(row, outputs.count, [&](int64_t i, Vec sums, int64_t count) {
      const auto part_of = [&](const Tensor& by_output) {
        const float* from = reinterpret_cast<const float*>(by_output.at(outputs.first + i));
        return count == kLanes ? load(from) : load_first(from, count);
      };
      return multiply_add(sums + load(changes + i), part_of(gains), part_of(offsets));
    });
  });
}

std::vector<LowRank> list_updates(const AtomLowRank* updates, int64_t num_updates, int64_t num_outputs) {
  std::vector<LowRank> listed;
  listed.reserve(num_updates);
  for (const AtomLowRank& given : std::span(updates, num_updates)) {
    const LowRank update(given);
    require(update.first_output >= 0 && update.first_output <= num_outputs - update.num_outputs(),
            "an update reaches past the ", num_outputs, " outputs");
    for (const LowRank& other : listed)
      require(other.lora != update.lora || other.first_output >= update.end_output() ||
                  other.end_output() <= update.first_output,
              "two updates of one LoRA share outputs");
    listed.push_back(update);
  }
  return listed;
}

void project_groups(Team& team, std::span<const LoraGroup> groups, DType x_dtype) {
  if (groups.empty()) return;
  const int64_t parts_per_group = ceil_div(2 * team.size(), groups.size());
  std::vector<Item> items;
  for (const LoraGroup& group : groups) {
    const int64_t rank = group.update->rank();
    cut(group, rank, round_up(ceil_div(rank, parts_per_group), kDotRows), items);
  }
  team.account([&] { return account("LoRA, down", groups, &LowRank::down); });
  team.for_each(items.size(), [&](int64_t index) { project_down(items[index], x_dtype); });
}

}  // namespace atom

AtomObject* atom_add_low_rank(AtomTensor out, AtomTensor x, AtomTensor token_loras, const AtomLowRank* updates,
                              int64_t num_updates) {
  return atom::create<atom::AddLowRank>(out, x, token_loras, updates, num_updates);
}
