// Fused experts: sort by expert, gate and up with the activation, down, and the weighted sum.
#include <vector>

#include "matmul.h"
#include "team.h"

namespace atom {

class ExpertTable final : public Object {
 public:
  struct Expert {
    Matrix gate, up, down;
  };

  // `matrices` are gate, up and down of one expert after another. `local` gives each global id's place, or -1.
  ExpertTable(const Matrix* matrices, int64_t count, const Tensor& local) {
    require(count % 3 == 0, "each expert has three matrices");
    for (const Matrix* next = matrices; next < matrices + count; next += 3)
      experts.push_back({next[0], next[1], next[2]});
    if (count) width = experts[0].gate.rows(), hidden = experts[0].down.rows();
    for (const Expert& expert : experts) {
      expert.gate.check("gate", width, hidden);
      expert.up.check("up", width, hidden);
      expert.down.check("down", hidden, width);
    }
    local.expect_integers("expert_map", {kAny});
    for (int64_t id = 0; id < local.shape[0]; id++) {
      places.push_back(local.integer(id));
      require(places[id] >= -1 && places[id] < count / 3, "expert_map names local expert ", places[id], " of ",
              count / 3);
    }
  }

  std::vector<Expert> experts;
  std::vector<int64_t> places;
  int64_t hidden = 0, width = 0;
};

namespace {

// The (token, choice) pairs of one pass, sorted by expert and cut into groups that one product can take.
struct Schedule {
  struct Group {
    int64_t expert, first, tokens, x_offset, hidden_offset;
  };
  struct Part {
    int64_t group, part;
  };
  static constexpr int64_t kElsewhere = -1;

  std::vector<Group> groups;
  std::vector<Part> parts;      // the work of packing
  std::vector<int64_t> tokens;  // by sorted row
  std::vector<int64_t> rows;    // by pair, or kElsewhere
  std::vector<int64_t> expert_ends;
};

}  // namespace

class Moe final : public Op {
 public:
  struct Activation {
    float sharpness, limit, up_offset;
  };

  Moe(const Tensor& out, const Tensor& x, const Tensor& ids, const Tensor& weights, const ExpertTable* table,
      const Activation& activation, const Tensor& shared)
      : out_(out), x_(x), ids_(ids), weights_(weights), shared_(shared), table_(*table), activation_(activation) {
    x.expect_floats("x", {kAny, table->experts.empty() ? kAny : table->hidden});
    out.expect_floats("out", {x.shape[0], x.width()});
    if (shared) shared.expect_floats("shared", {x.shape[0], x.width()});
    ids.expect_integers("ids", {x.shape[0], kAny});
    weights.expect_floats("weights", {x.shape[0], ids.width()});
    require(weights.dtype == DType::float32, "weights must be float32");

    x_stride_ = padded_stride(x.width());
    const int64_t floats_per_token = std::max<int64_t>(1, ids.width() * (x_stride_ + table->width));
    const int64_t passes = ceil_div(x.shape[0], std::max<int64_t>(1, kPassFloats / floats_per_token));
    per_pass_ = passes ? ceil_div(x.shape[0], passes) : 0;
    const int64_t pairs = per_pass_ * ids.width();
    padded_pairs_ = pairs + kPanel * std::min<int64_t>(pairs, table->experts.size() + pairs / kGroupTokens);
  }

  int64_t shared_floats() const override { return padded_pairs_ * (x_stride_ + padded_stride(table_.width)); }

  void run(Team& team) const override {
    for (int64_t first = 0; first < x_.shape[0]; first += per_pass_) {
      const int64_t tokens = std::min(per_pass_, x_.shape[0] - first);
      team.for_each(1, [&](int64_t) {
        if (first == 0) check_ids();
        sort(first, tokens);
      });
      const auto& groups = schedule_.groups;
      team.for_each_row(schedule_.parts.size(), [&](int64_t item) {
        const Group& group = groups[schedule_.parts[item].group];
        auto row = [&](int64_t i) { return x_.at(schedule_.tokens[group.first + i]); };
        inputs(team, group).pack(schedule_.parts[item].part, x_.dtype, row);
      });
      const int64_t up_blocks = ceil_div(table_.width, kBlockRows), down_blocks = ceil_div(table_.hidden, kBlockRows);
      team.for_each(groups.size() * up_blocks,
                    [&](int64_t item) { activate(team, groups[item / up_blocks], item % up_blocks * kBlockRows); });
      team.for_each(groups.size() * down_blocks, [&](int64_t item) {
        project_down(team, groups[item / down_blocks], item % down_blocks * kBlockRows);
      });
      team.for_each_row(tokens, [&](int64_t token) { combine(team, first, token); });
    }
  }

 private:
  using Group = Schedule::Group;
  static constexpr int64_t kPassFloats = 32 << 20;  // bounds the memory of a long prompt
  static constexpr int64_t kGroupTokens = 256;

  Packed inputs(const Team& team, const Group& group) const {
    return {team.shared() + group.x_offset, group.tokens, table_.hidden};
  }
  Packed activations(const Team& team, const Group& group) const {
    return {team.shared() + padded_pairs_ * x_stride_ + group.hidden_offset, group.tokens, table_.width};
  }
  // Overwrites the packed inputs, which are dead by then.
  float* result(const Team& team, int64_t row) const { return team.shared() + row * x_stride_; }

  void check_ids() const {
    const int64_t experts = table_.places.size();
    for (int64_t token = 0; token < ids_.shape[0]; token++)
      for (int64_t k = 0; k < ids_.width(); k++)
        require(ids_.integer(token, k) >= 0 && ids_.integer(token, k) < experts, "expert id ", ids_.integer(token, k),
                " is not one of the ", experts, " experts");
  }

  void sort(int64_t first_token, int64_t tokens) const {
    auto& [groups, parts, sorted_tokens, rows, ends] = schedule_;
    const int64_t chosen = ids_.width(), experts = table_.experts.size();
    rows.resize(tokens * chosen);
    ends.assign(experts + 1, 0);
    for (int64_t pair = 0; pair < tokens * chosen; pair++) {
      rows[pair] = table_.places[ids_.integer(first_token + pair / chosen, pair % chosen)];
      if (rows[pair] != Schedule::kElsewhere) ends[rows[pair] + 1]++;
    }

    groups.clear(), parts.clear();
    for (int64_t expert = 0, x_offset = 0, hidden_offset = 0; expert < experts; expert++) {
      const int64_t count = ends[expert + 1], pieces = ceil_div(count, kGroupTokens);
      const int64_t size = pieces ? round_up(ceil_div(count, pieces), kPanel) : 0;
      for (int64_t done = 0; done < count; done += size) {
        const Packed x(nullptr, std::min(size, count - done), table_.hidden);
        for (int64_t part = 0; part < x.parts(); part++) parts.push_back({int64_t(groups.size()), part});
        groups.push_back({expert, ends[expert] + done, x.tokens, x_offset, hidden_offset});
        x_offset += x.floats();
        hidden_offset += Packed(nullptr, x.tokens, table_.width).floats();
      }
      ends[expert + 1] += ends[expert];
    }

    sorted_tokens.resize(ends[experts]);
    for (int64_t pair = 0; pair < tokens * chosen; pair++)
      if (rows[pair] != Schedule::kElsewhere) {
        rows[pair] = ends[rows[pair]]++;
        sorted_tokens[rows[pair]] = first_token + pair / chosen;
      }
  }

  void activate(const Team& team, const Group& group, int64_t row) const {
    const ExpertTable::Expert& expert = table_.experts[group.expert];
    const Packed x = inputs(team, group);
    const int64_t rows = std::min(kBlockRows, table_.width - row), tile = tile_floats(x.tokens);
    float *gate = team.scratch(2 * tile + multiply_scratch_floats(x.tokens)), *up = gate + tile;
    multiply(expert.gate, row, rows, x, gate, up + tile);
    multiply(expert.up, row, rows, x, up, up + tile);

    const Vec limit = splat(activation_.limit);
    for (int64_t token = 0; token < x.tokens; token++)
      for (int64_t r = 0, i = token * kBlockRows; r < rows; r += kLanes, i += kLanes) {
        const Vec opening = min(limit, load(gate + i)), value = max(-limit, min(limit, load(up + i)));
        const Vec product = opening * sigmoid(opening * activation_.sharpness) * (value + activation_.up_offset);
        store(gate + i, lane_numbers() < float(rows - r) ? product : Vec{});
      }
    activations(team, group).pack_tile(gate, row, rows);
  }

  void project_down(const Team& team, const Group& group, int64_t row) const {
    const int64_t rows = std::min(kBlockRows, table_.hidden - row);
    float* tile = team.scratch(tile_floats(group.tokens) + multiply_scratch_floats(group.tokens));
    multiply(table_.experts[group.expert].down, row, rows, activations(team, group), tile,
             tile + tile_floats(group.tokens));
    for (int64_t token = 0; token < group.tokens; token++)
      for (int64_t r = 0; r < rows; r += kLanes)
        store(result(team, group.first + token) + row + r, load(tile + token * kBlockRows + r));
  }

  // In the order of the token's choices, so that the sum does not depend on the threads.
  void combine(const Team& team, int64_t first_token, int64_t token) const {
    float* total = team.scratch(x_stride_);
    if (shared_) widen(shared_.dtype, shared_.at(first_token + token), x_.width(), total);
    else std::fill_n(total, x_stride_, 0.0f);
    for (int64_t k = 0; k < ids_.width(); k++) {
      const int64_t row = schedule_.rows[token * ids_.width() + k];
      if (row == Schedule::kElsewhere) continue;
      const float weight = read<float>(weights_.at(first_token + token, k)), *values = result(team, row);
      for (int64_t i = 0, end = x_.width(); i < end; i += kLanes)
        store(total + i, load(total + i) + weight * load(values + i));
    }
    narrow(total, x_.width(), out_.dtype, out_.at(first_token + token));
  }

  Tensor out_, x_, ids_, weights_, shared_;
  const ExpertTable& table_;
  Activation activation_;
  int64_t x_stride_, per_pass_, padded_pairs_;
  mutable Schedule schedule_;  // written by one thread, in a phase of its own
};

extern "C" Object* atom_expert_table(const Matrix* matrices, int64_t count, const Tensor& local) {
  return create<ExpertTable>(matrices, count, local);
}

extern "C" Object* atom_moe(const Tensor& out, const Tensor& x, const Tensor& ids, const Tensor& weights,
                            const ExpertTable* table, double sharpness, double limit, double up_offset,
                            const Tensor& shared) {
  return create<Moe>(out, x, ids, weights, table, Moe::Activation{float(sharpness), float(limit), float(up_offset)},
                     shared);
}

}  // namespace atom
