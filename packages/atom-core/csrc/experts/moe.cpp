// Fused experts. Pairs of token and expert are sorted by expert, and then go through four phases: packing, gate and up
// with the activation, down, and each token's weighted sum. An item of work is a block of one expert's rows, so uneven
// routing leaves no thread idle.
#include <numeric>

#include "experts/sorting.h"
#include "products/matmul.h"
#include "runtime/op.h"
#include "vectors/math.h"

namespace atom {
namespace {

struct MoeArguments {
  Tensor out, x, topk_ids, topk_weights, shared;
  const ExpertTable& table;
  AtomActivation activation;
  bool rounds_intermediate;  // to the dtype of x, where that is faster
};

// A matrix, and what it multiplies.
struct Projection {
  const Matrix& matrix;
  const Microkernel& kernel;
  Activations x;

  Results multiply_block(int64_t first_row, int64_t num_rows, Upcoming upcoming, Scratch& scratch) const {
    const Results results(x.num_tokens(), num_rows, scratch);
    multiply(
        kernel,
        {.matrix = matrix, .first_row = first_row, .num_rows = num_rows, .x = x, .out = results, .upcoming = upcoming});
    return results;
  }
};

// The work on some consecutive tokens.
class Pass : MoeArguments {
 public:
  Pass(const MoeArguments& arguments, int64_t first_token, int64_t num_tokens)
      : MoeArguments(arguments),
        first_token_(first_token),
        num_tokens_(num_tokens),
        pairs_(table, topk_ids, first_token, num_tokens),
        result_stride_(padded_stride(x.width())) {}

  void run(Team& team) {
    Scratch scratch;
    plan_down(scratch);
    {
      Scratch for_inputs;
      plan_gate_and_up(for_inputs);
      pack_inputs(team);
      for_each_block(team, table.intermediate_size, gate_block_rows(), &Pass::activate);
    }
    results_ = scratch.floats(pairs_.num_slots() * result_stride_);
    for_each_block(team, table.hidden_size, down_block_rows(), &Pass::project_down);
    team.for_rows(num_tokens_, topk_ids.width() * x.width(), [&](int64_t first, int64_t end) {
      for (int64_t token = first; token < end; token++) combine(token);
    });
  }

 private:
  using Batch = SortedPairs::Batch;
  using BlockWork = void (Pass::*)(int64_t batch, int64_t first_row, int64_t num_rows) const;

  // Activations to be packed from these tokens, or with no list from all in order.
  struct Input {
    Activations packed;
    const int32_t* tokens;
  };

  void plan_down(Scratch& scratch) {
    downs_.reserve(pairs_.batches().size());
    for (const Batch& batch : pairs_.batches()) {
      const Microkernel& kernel = choose_microkernel({.matrix = batch.expert.down,
                                                      .x_dtype = rounds_intermediate ? x.dtype : ATOM_FLOAT32,
                                                      .num_tokens = std::ssize(batch.tokens)});
      const Activations intermediate(kernel.format, batch.tokens.size(), table.intermediate_size, scratch);
      downs_.push_back({.matrix = batch.expert.down, .kernel = kernel, .x = intermediate});
    }
  }

  void plan_gate_and_up(Scratch& scratch) {
    gates_.reserve(pairs_.batches().size());
    ups_.reserve(pairs_.batches().size());
    for (const Batch& batch : pairs_.batches()) {
      gates_.push_back(plan_projection(batch.expert.gate, batch, scratch));
      ups_.push_back(plan_projection(batch.expert.up, batch, scratch));
    }
  }

  // A token is packed into rows once for all its experts. Panels mix tokens, so each batch has its own.
  Projection plan_projection(const Matrix& matrix, const Batch& batch, Scratch& scratch) {
    const Microkernel& kernel =
        choose_microkernel({.matrix = matrix, .x_dtype = x.dtype, .num_tokens = std::ssize(batch.tokens)});
    const bool is_shared = !is_in_panels(kernel.format);
    const int32_t* tokens = is_shared ? nullptr : batch.tokens.data();
    auto input = std::ranges::find_if(
        inputs_, [&](const Input& input) { return input.packed.format() == kernel.format && input.tokens == tokens; });
    if (input == inputs_.end()) {
      const Activations packed(kernel.format, is_shared ? num_tokens_ : batch.tokens.size(), x.width(), scratch);
      input = inputs_.insert(input, {.packed = packed, .tokens = tokens});
    }
    return {.matrix = matrix, .kernel = kernel, .x = is_shared ? input->packed.gather(batch.tokens) : input->packed};
  }

  void pack_inputs(Team& team) const {
    struct Part {
      const Input& input;
      int64_t index;
    };
    std::vector<Part> parts;
    int64_t num_rows = 0;
    for (const Input& input : inputs_) {
      for (int64_t index = 0; index < input.packed.num_parts(); index++) parts.push_back({input, index});
      num_rows += input.packed.num_tokens();
    }
    if (parts.empty()) return;
    team.for_rows(parts.size(), num_rows * x.width() / parts.size(), [&](int64_t first, int64_t end) {
      for (const Part& part : std::span(parts).subspan(first, end - first)) {
        const int32_t* tokens = part.input.tokens;
        auto source = [&](int64_t i) { return x.at(first_token_ + (tokens ? tokens[i] : i)); };
        part.input.packed.pack(part.index, x.dtype, source);
      }
    });
  }

  // A block of the gate's rows becomes columns of the down projection's input, so its size must suit both.
  int64_t gate_block_rows() const {
    int64_t block_rows = kLanes;
    int64_t unit = kLanes;
    for (const Projection& gate : gates_) block_rows = std::max(block_rows, gate.kernel.block_rows);
    for (const Projection& down : downs_) unit = std::max(unit, column_unit(down.x.format()));
    return std::lcm(block_rows, unit);
  }

  int64_t down_block_rows() const {
    int64_t block_rows = kLanes;
    for (const Projection& down : downs_) block_rows = std::max(block_rows, down.kernel.block_rows);
    return block_rows;
  }

  void for_each_block(Team& team, int64_t num_rows, int64_t block_rows, BlockWork work) const {
    const int64_t num_blocks = ceil_div(num_rows, block_rows);
    team.for_each(pairs_.batches().size() * num_blocks, [&](int64_t item) {
      const int64_t first_row = item % num_blocks * block_rows;
      (this->*work)(item / num_blocks, first_row, std::min(block_rows, num_rows - first_row));
    });
  }

  // After an expert's last row comes the next expert's first.
  static Upcoming block_at(const std::vector<Projection>& projections, int64_t batch, int64_t row) {
    if (row < projections[batch].matrix.rows()) return {.matrix = &projections[batch].matrix, .first_row = row};
    return {.matrix = batch + 1 < std::ssize(projections) ? &projections[batch + 1].matrix : nullptr};
  }

  void activate(int64_t batch, int64_t first_row, int64_t num_rows) const {
    Scratch scratch;
    const Results gates = gates_[batch].multiply_block(first_row, num_rows, {&ups_[batch].matrix, first_row}, scratch);
    const Results ups =
        ups_[batch].multiply_block(first_row, num_rows, block_at(gates_, batch, first_row + num_rows), scratch);
    const Activations& intermediate = downs_[batch].x;
    const DType dtype = is_bf16(intermediate.format()) ? ATOM_BFLOAT16 : ATOM_FLOAT32;
    const Vec limit = splat(activation.limit);
    for (int64_t token = 0; token < intermediate.num_tokens(); token++)
      for (int64_t r = 0; r < num_rows; r += kLanes) {
        const Vec gate = min(limit, load(gates.row(token) + r));
        const Vec up = max(-limit, min(limit, load(ups.row(token) + r)));
        const Vec activated = gate * sigmoid(gate * activation.alpha) * (up + activation.up_offset);
        if (dtype == ATOM_BFLOAT16) store(reinterpret_cast<bf16*>(ups.row(token)) + r, activated);
        else store(ups.row(token) + r, activated);
      }
    const Columns columns{.first = first_row, .count = num_rows};
    for (int64_t part = 0; part < intermediate.num_parts(); part++)
      intermediate.pack(part, columns, dtype, [&](int64_t token) { return ups.row(token); });
  }

  void project_down(int64_t batch, int64_t first_row, int64_t num_rows) const {
    Scratch scratch;
    const Results results =
        downs_[batch].multiply_block(first_row, num_rows, block_at(downs_, batch, first_row + num_rows), scratch);
    const int64_t first_slot = pairs_.batches()[batch].first_slot;
    for (int64_t token = 0; token < downs_[batch].x.num_tokens(); token++) {
      float* to = result(first_slot + token) + first_row;
      for (int64_t r = 0; r < num_rows; r += kLanes) store(to + r, load(results.row(token) + r));
    }
  }

  // In the order of the token's choices, so that the sum does not depend on the threads.
  void combine(int64_t token) const {
    const int64_t hidden_size = x.width();
    Scratch scratch;
    float* total = scratch.floats(hidden_size);
    if (shared) widen(shared.dtype, shared.at(first_token_ + token), hidden_size, total);
    else std::fill_n(total, round_up(hidden_size, kLanes), 0.0f);
    for (int64_t choice = 0; choice < topk_ids.width(); choice++) {
      const int32_t slot = pairs_.slot(token, choice);
      if (slot == SortedPairs::kNoSlot) continue;
      const float weight = read<float>(topk_weights.at(first_token_ + token, choice));
      const float* values = result(slot);
      for (int64_t i = 0; i < hidden_size; i += kLanes) store(total + i, load(total + i) + weight * load(values + i));
    }
    narrow(total, hidden_size, out.dtype, out.at(first_token_ + token));
  }

  float* result(int64_t slot) const { return results_ + slot * result_stride_; }

  int64_t first_token_, num_tokens_;
  SortedPairs pairs_;
  std::vector<Input> inputs_;
  std::vector<Projection> gates_, ups_, downs_;  // one of each for every batch
  int64_t result_stride_;
  float* results_ = nullptr;  // each slot's output of its expert
};

class Moe final : public Op, MoeArguments {
 public:
  Moe(const Tensor& out, const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, AtomObject* experts,
      const AtomActivation& activation, const Tensor& shared, bool rounds_intermediate)
      : MoeArguments{.out = out,
                     .x = x,
                     .topk_ids = topk_ids,
                     .topk_weights = topk_weights,
                     .shared = shared,
                     .table = object_as<ExpertTable>(experts),
                     .activation = activation,
                     .rounds_intermediate = rounds_intermediate} {
    x.expect_floats("x", {kAny, table.experts.empty() ? kAny : table.hidden_size});
    out.expect_floats("out", {x.shape[0], x.width()});
    if (shared) shared.expect_floats("shared", {x.shape[0], x.width()});
    topk_ids.expect_integers("topk_ids", {x.shape[0], kAny});
    topk_weights.expect_floats("topk_weights", {x.shape[0], topk_ids.width()});
    require(topk_weights.dtype == ATOM_FLOAT32, "topk_weights must be float32");
  }

  void run(Team& team) const override {
    constexpr int64_t kMaxFloatsPerPass = 32 << 20;  // bounds the memory of a long prompt
    const int64_t num_tokens = x.shape[0];
    if (num_tokens == 0) return;
    check_ids();
    const int64_t floats_per_token = std::max<int64_t>(1, topk_ids.width() * (x.width() + table.intermediate_size));
    const int64_t tokens_per_pass = even_part(num_tokens, std::max<int64_t>(1, kMaxFloatsPerPass / floats_per_token));
    for (int64_t first = 0; first < num_tokens; first += tokens_per_pass)
      Pass(*this, first, std::min(tokens_per_pass, num_tokens - first)).run(team);
  }

 private:
  void check_ids() const {
    const int64_t num_experts = table.local_index.size();
    for (int64_t token = 0; token < topk_ids.shape[0]; token++)
      for (int64_t choice = 0; choice < topk_ids.width(); choice++) {
        const int64_t id = topk_ids.integer(token, choice);
        require(id >= 0 && id < num_experts, "expert id ", id, " is not one of the ", num_experts, " experts");
      }
  }
};

}  // namespace
}  // namespace atom

AtomObject* atom_moe(AtomTensor out, AtomTensor x, AtomTensor topk_ids, AtomTensor topk_weights, AtomObject* experts,
                     AtomActivation activation, AtomTensor shared, bool rounds_intermediate) {
  return atom::create<atom::Moe>(out, x, topk_ids, topk_weights, experts, activation, shared, rounds_intermediate);
}
