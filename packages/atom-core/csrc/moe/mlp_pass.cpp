#include "moe/mlp_pass.h"

#include <numeric>
#include <optional>
#include <utility>

#include "layers/activation.h"
#include "matmul/blocks.h"
#include "moe/lora_pass.h"

namespace atom {
namespace {

// A matrix, and what it multiplies.
struct Projection {
  const Matrix& matrix;
  const Microkernel& kernel;
  Activations x;

  Results multiply_block(const Block& block, Upcoming upcoming, Scratch& scratch) const {
    const Results results(block.num_tokens, block.num_rows, scratch);
    multiply(kernel, {.matrix = matrix,
                      .first_row = block.first_row,
                      .num_rows = block.num_rows,
                      .x = x.slice(block.first_token, block.num_tokens),
                      .out = results,
                      .upcoming = upcoming});
    return results;
  }
};

Upcoming block_after(int64_t item, const Blocks& blocks, const std::vector<Projection>& projections) {
  if (item + 1 == blocks.count()) return {};
  const Block next = blocks[item + 1];
  return {.matrix = &projections[next.matmul].matrix, .first_row = next.first_row};
}

int64_t bytes_of(const std::vector<Projection>& projections) {
  int64_t bytes = 0;
  for (const Projection& projection : projections) bytes += projection.matrix.total_bytes();
  return bytes;
}

class MlpPass {
 public:
  MlpPass(const Tensor& x, std::span<const MlpBatch> batches) : x_(x), batches_(batches) {}

  void run(Team& team, const Tensor& token_loras) {
    Scratch scratch;
    prefetch_patterns();
    plan(scratch);
    if (token_loras) loras_.emplace(x_, token_loras, batches_, scratch);
    defer_packing(team);
    if (loras_) loras_->project_inputs(team);

    std::vector<Extent> extents(batches_.size());
    for (size_t i = 0; i < batches_.size(); i++) extents[i] = gate_extent(i);
    const Blocks gate_blocks(extents, team.size());
    team.account([&] { return Account{"MLP, gate and up", gate_and_up_bytes()}; });
    team.for_each(gate_blocks.count(), [&](int64_t item) { activate(gate_blocks, item); });
    defer_reordering(team);
    if (loras_) loras_->project_intermediates(team);

    for (size_t i = 0; i < batches_.size(); i++) extents[i] = down_extent(i);
    const Blocks down_blocks(extents, team.size());
    team.account([&] { return Account{"MLP, down", bytes_of(downs_)}; });
    team.for_each(down_blocks.count(), [&](int64_t item) { project_down(down_blocks, item); });
  }

 private:
  // Activations to be packed from these tokens, or with no list from all in order.
  struct Input {
    Activations packed;
    const int32_t* tokens;
  };

  int64_t size_of(const MlpBatch& batch) const { return batch.tokens.empty() ? x_.shape[0] : batch.tokens.size(); }

  bool has_gate(int64_t batch) const { return !batches_[batch].activation.squared_relu; }

  int64_t gate_and_up_bytes() const {
    int64_t bytes = bytes_of(ups_);
    for (size_t i = 0; i < gates_.size(); i++) bytes += has_gate(i) ? gates_[i].matrix.total_bytes() : 0;
    return bytes;
  }

  void prefetch_patterns() const {
    const Expert* latest = nullptr;
    for (const MlpBatch& batch : batches_)
      if (std::exchange(latest, &batch.pattern) != &batch.pattern)
        for (size_t offset = 0; offset < sizeof(Expert); offset += kCacheLine) prefetch_to_l2(latest, offset);
  }

  void plan(Scratch& scratch) {
    gates_.reserve(batches_.size());
    ups_.reserve(batches_.size());
    downs_.reserve(batches_.size());
    intermediates_.reserve(batches_.size());
    for (const MlpBatch& batch : batches_) {
      const Expert& pattern = batch.pattern;
      gates_.push_back(plan_projection(batch.mlp.gate, pattern.gate, batch, scratch));
      ups_.push_back(plan_projection(batch.mlp.up, pattern.up, batch, scratch));
      const Microkernel& kernel = choose_microkernel({.matrix = pattern.down,
                                                      .x_dtype = batch.rounds_intermediate ? x_.dtype : ATOM_FLOAT32,
                                                      .num_tokens = size_of(batch)});
      const Activations packed(kernel.format, size_of(batch), pattern.down, scratch);
      downs_.push_back({.matrix = batch.mlp.down, .kernel = kernel, .x = packed});
      intermediates_.push_back(pattern.down.needs_whole_rows()
                                   ? Activations(Format::rows, size_of(batch), pattern.down.num_inputs, scratch)
                                   : packed);
    }
  }

  // A token is packed into rows once for all its experts. Panels mix tokens, and an order is one matrix's, so
  // those are packed for each list of tokens.
  Projection plan_projection(const Matrix& matrix, const Matrix& pattern, const MlpBatch& batch, Scratch& scratch) {
    const Microkernel& kernel =
        choose_microkernel({.matrix = pattern, .x_dtype = x_.dtype, .num_tokens = size_of(batch)});
    const bool is_listed = !batch.tokens.empty();
    const int32_t* tokens = is_listed && (is_in_panels(kernel.format) || pattern.order) ? batch.tokens.data() : nullptr;
    auto input = std::ranges::find_if(inputs_, [&](const Input& input) {
      return input.packed.suit(kernel.format, pattern) && input.tokens == tokens;
    });
    if (input == inputs_.end()) {
      const Activations packed(kernel.format, tokens ? size_of(batch) : x_.shape[0], pattern, scratch);
      input = inputs_.insert(input, {.packed = packed, .tokens = tokens});
    }
    const bool gathers = is_listed && !tokens;
    return {.matrix = matrix, .kernel = kernel, .x = gathers ? input->packed.gather(batch.tokens) : input->packed};
  }

  void defer_packing(Team& team) {
    if (std::ranges::none_of(inputs_, &Input::tokens)) {
      for (const Input& input : inputs_) team.defer(input.packed.packing_of(x_));
      return;
    }
    for (const Input& input : inputs_)
      for (int64_t index = 0; index < input.packed.num_parts(); index++) parts_.push_back({input, index});
    team.defer({.num_rows = std::ssize(parts_),
                .row_size = kLanes * x_.width(),
                .body = [this](int64_t first, int64_t end) { pack_parts(first, end); }});
  }

  void pack_parts(int64_t first, int64_t end) const {
    for (const Part& part : std::span(parts_).subspan(first, end - first)) {
      const int32_t* tokens = part.input.tokens;
      part.input.packed.pack(part.index, x_.dtype, [&](int64_t i) { return x_.at(tokens ? tokens[i] : i); });
    }
  }

  // A down projection may need whole rows, which no block of the first phase has.
  void defer_reordering(Team& team) const {
    if (std::ranges::none_of(batches_, [](const MlpBatch& batch) { return batch.pattern.down.needs_whole_rows(); }))
      return;
    team.defer({.num_rows = std::ssize(downs_),
                .row_size = downs_[0].x.num_tokens() * downs_[0].x.num_columns(),
                .body = [this](int64_t first, int64_t end) {
                  for (int64_t batch = first; batch < end; batch++)
                    if (downs_[batch].matrix.needs_whole_rows())
                      downs_[batch].x.pack_all(ATOM_FLOAT32,
                                               [&](int64_t token) { return intermediates_[batch].row(token); });
                }});
  }

  // A block of the gate's rows becomes columns of the down projection's input, so its size must suit both.
  Extent gate_extent(int64_t batch) const {
    const Projection& gate = gates_[batch];
    const int64_t shared_unit = std::lcm(gate.kernel.block_rows.unit, ups_[batch].kernel.block_rows.unit);
    const int64_t unit = std::lcm(shared_unit, column_unit(intermediates_[batch].format()));
    return {.num_rows = batches_[batch].pattern.gate.rows(),
            .num_tokens = gate.x.num_tokens(),
            .block_rows = {.best = round_up(gate.kernel.block_rows.best, unit), .unit = unit}};
  }

  Extent down_extent(int64_t batch) const {
    const Projection& down = downs_[batch];
    return {.num_rows = x_.width(), .num_tokens = down.x.num_tokens(), .block_rows = down.kernel.block_rows};
  }

  void activate(const Blocks& blocks, int64_t item) const {
    const Block block = blocks[item];
    const Projection& up_projection = ups_[block.matmul];
    Scratch scratch;
    const Results gates =
        has_gate(block.matmul)
            ? gates_[block.matmul].multiply_block(block, {&up_projection.matrix, block.first_row}, scratch)
            : Results(block.num_tokens, block.num_rows, scratch);  // which the activation ignores
    const Results ups = up_projection.multiply_block(block, block_after(item, blocks, gates_), scratch);
    if (loras_) loras_->update_gates_and_ups(block, gates, ups);
    const Activations intermediate = intermediates_[block.matmul].slice(block.first_token, block.num_tokens);
    const DType dtype = is_bf16(intermediate.format()) ? ATOM_BFLOAT16 : ATOM_FLOAT32;
    const AtomActivation activation = batches_[block.matmul].activation;
    for (int64_t token = 0; token < block.num_tokens; token++)
      for (int64_t r = 0; r < block.num_rows; r += kLanes) {
        const Vec result = activated(load(gates.row(token) + r), load(ups.row(token) + r), activation);
        if (dtype == ATOM_BFLOAT16) store(reinterpret_cast<bf16*>(ups.row(token)) + r, result);
        else store(ups.row(token) + r, result);
      }
    if (loras_) loras_->keep_intermediates(block, dtype, ups);
    const Columns columns{.first = block.first_row, .count = block.num_rows};
    for (int64_t part = 0; part < intermediate.num_parts(); part++)
      intermediate.pack(part, columns, dtype, [&](int64_t token) { return ups.row(token); });
  }

  void project_down(const Blocks& blocks, int64_t item) const {
    const Block block = blocks[item];
    const MlpBatch& batch = batches_[block.matmul];
    Scratch scratch;
    const Results results = downs_[block.matmul].multiply_block(block, block_after(item, blocks, downs_), scratch);
    if (loras_) loras_->update_outputs(block, results);
    char* out = batch.out + block.first_token * batch.out_row_bytes + block.first_row * float_size(batch.out_dtype);
    for (int64_t token = 0; token < block.num_tokens; token++)
      narrow(results.row(token), block.num_rows, batch.out_dtype, out + token * batch.out_row_bytes);
  }

  struct Part {
    const Input& input;
    int64_t index;
  };

  const Tensor& x_;
  std::span<const MlpBatch> batches_;
  std::optional<LoraPass> loras_;
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
  std::vector<Projection> gates_, ups_, downs_;  // one of each for every batch
  std::vector<Activations>
      intermediates_;  // where the activation goes: usually straight into the down projection's input
};

}  // namespace

void run_mlps(Team& team, const Tensor& x, const Tensor& token_loras, std::span<const MlpBatch> batches) {
  MlpPass(x, batches).run(team, token_loras);
}

}  // namespace atom
