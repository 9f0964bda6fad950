#include "attention/paged.h"

#include <atomic>
#include <memory>

namespace atom {
namespace {

using Piece = AttentionPlan::Piece;
using Query = AttentionPlan::Query;

ATOM_INLINE void fill_evenly(const char** addresses, int64_t count, const char* first, int64_t step) {
  for (int64_t i = 0; i < count; i++) addresses[i] = first + i * step;
}

// A table of biases by distance as Softmax takes it: divided by the scale, and with margins.
class BiasTable {
 public:
  BiasTable(const Tensor& table, float scale, Scratch& scratch) {
    if (!table) return;
    reach_ = table.width() / 2;
    stride_ = table.width() + 2 * DistanceBias::kMargin;
    data_ = scratch.floats(table.shape[0] * stride_ + kLanes);
    for (int64_t head = 0; head < table.shape[0]; head++) {
      float* row = data_ + head * stride_ + DistanceBias::kMargin;
      widen(table.dtype, table.at(head), table.width(), row);
      for (int64_t i = 0; i < table.width(); i++) row[i] /= scale;
      std::fill_n(row - DistanceBias::kMargin, DistanceBias::kMargin, row[0]);
      std::fill_n(row + table.width(), DistanceBias::kMargin, row[table.width() - 1]);
    }
  }

  DistanceBias of(int64_t head, int64_t position) const {
    return {.at_zero = data_ + head * stride_ + DistanceBias::kMargin + reach_, .reach = reach_, .position = position};
  }

 private:
  float* data_ = nullptr;
  int64_t reach_ = 0, stride_ = 0;
};

// One call's work on the pieces of its plan.
class PieceRunner {
 public:
  PieceRunner(const PagedAttention& attention, Scratch& scratch)
      : op_(attention),
        plan_(attention.plan),
        bias_table_(attention.distance_bias, attention.scale, scratch),
        v_head_dim_(attention.values.width()),
        heads_per_item_(plan_.heads_per_item()),
        parts_per_group_(ceil_div(plan_.group_size, heads_per_item_)),
        partials_(scratch.floats(num_heads() * plan_.partial_blocks.size() * RowResult::size(v_head_dim_))),
        counters_(scratch.take<Counter>(num_head_parts() * plan_.partial_blocks.size())) {
    for (const int64_t index : plan_.split_queries)
      std::uninitialized_value_construct_n(counters_of(plan_.queries[index]), num_head_parts());
  }

  int64_t num_items() const { return plan_.pieces.size() * num_head_parts(); }

  Account account() const {
    const int64_t width = op_.keys.width() + (op_.values.data == op_.keys.data ? 0 : v_head_dim_);
    int64_t num_keys = 0;
    for (const Piece& piece : plan_.pieces) num_keys += piece.keys.end - piece.keys.begin;
    return {.name = "attention", .bytes = num_keys * plan_.num_kv_heads * width * op_.keys.item_size};
  }

  void attend(int64_t item) const {
    const Piece& piece = piece_of(item);
    const int64_t kv_head = kv_head_of(item);
    Scratch scratch;
    Softmax softmax({.num_rows = piece.num_queries * heads_of(item).count,
                     .num_blocks = piece.keys.end_block() - piece.keys.first_block(),
                     .head_dim = op_.keys.width(),
                     .v_head_dim = v_head_dim_,
                     .cache_dtype = op_.keys.dtype,
                     .may_round = op_.may_round,
                     .scale = op_.scale,
                     .soft_cap = op_.soft_cap,
                     .biases = biases_of(item, scratch)},
                    scratch);
    for_each_row(item, [&](int64_t row, const Query& query, int64_t head) {
      softmax.set_row(row, op_.queries.dtype, op_.queries.at(query.token, head), query.seen);
    });

    // The next item is usually this thread's too.
    KeyBlock upcoming;
    const int64_t next = std::min(item + 1, num_items() - 1);
    const Piece& next_piece = piece_of(next);
    upcoming.locate(next_piece.keys, next_piece.keys.first_block(),
                    [&](KeyBlock& block) { find(next_piece, kv_head_of(next), block); });
    softmax.add_keys(piece.keys, [&](KeyBlock& block) { find(piece, kv_head, block); }, &upcoming);
    softmax.finish();

    for_each_row(item, [&](int64_t row, const Query& query, int64_t head) {
      if (piece.partial == AttentionPlan::kNotSplit) write(softmax.result(row), query, head);
      else std::copy_n(softmax.result(row).data(), RowResult::size(v_head_dim_), partial(query, head, piece.partial));
    });
    if (piece.partial != AttentionPlan::kNotSplit) merge_finished(item);
  }

 private:
  struct Heads {
    int64_t first, count;
  };

  struct alignas(kCacheLine) Counter {
    std::atomic<int64_t> partials_done;
  };

  const DistanceBias* biases_of(int64_t item, Scratch& scratch) const {
    if (!op_.distance_bias) return nullptr;
    const Piece& piece = piece_of(item);
    DistanceBias* biases = scratch.take<DistanceBias>(piece.num_queries * heads_of(item).count);
    for_each_row(item, [&](int64_t row, const Query& query, int64_t head) {
      biases[row] = bias_table_.of(head, query.token - piece.first_slot);
    });
    return biases;
  }

  // The thread that leaves a query its last partial result merges them all, which saves a phase.
  void merge_finished(int64_t item) const {
    const Piece& piece = piece_of(item);
    const Heads heads = heads_of(item);
    const int64_t head_part = kv_head_of(item) * parts_per_group_ + item % parts_per_group_;
    for (const Query& query : std::span(plan_.queries).subspan(piece.first_query, piece.num_queries))
      if (++counters_of(query)[head_part].partials_done == query.num_partials)
        for (int64_t head = heads.first; head < heads.first + heads.count; head++) merge(query, head);
  }

  void merge(const Query& query, int64_t head) const {
    PairwiseOrder order;
    float* stack[PairwiseOrder::kMaxDepth];
    for (int64_t i = 0; i < query.num_partials; i++) {
      int64_t top = order.depth();
      stack[top] = partial(query, head, i);
      const int64_t* block = &plan_.partial_blocks[query.first_partial + i];
      order.push(block[0]);
      order.pop_before(i + 1 < query.num_partials ? block[1] : PairwiseOrder::kEnd);
      for (; top >= order.depth(); top--) RowResult(stack[top - 1], v_head_dim_).merge({stack[top], v_head_dim_});
    }
    write({partial(query, head, 0), v_head_dim_}, query, head);
  }

  Counter* counters_of(const Query& query) const { return counters_ + query.first_partial * num_head_parts(); }
  int64_t num_head_parts() const { return plan_.num_kv_heads * parts_per_group_; }
  int64_t num_heads() const { return plan_.num_kv_heads * plan_.group_size; }
  const Piece& piece_of(int64_t item) const { return plan_.pieces[item / parts_per_group_ % plan_.pieces.size()]; }
  int64_t kv_head_of(int64_t item) const { return item / parts_per_group_ / plan_.pieces.size(); }

  Heads heads_of(int64_t item) const {
    const int64_t in_group = item % parts_per_group_ * heads_per_item_;
    return {.first = kv_head_of(item) * plan_.group_size + in_group,
            .count = std::min(heads_per_item_, plan_.group_size - in_group)};
  }

  template <class Body>
  void for_each_row(int64_t item, Body&& body) const {
    const Piece& piece = piece_of(item);
    const Heads heads = heads_of(item);
    int64_t row = 0;
    for (const Query& query : std::span(plan_.queries).subspan(piece.first_query, piece.num_queries))
      for (int64_t head = heads.first; head < heads.first + heads.count; head++) body(row++, query, head);
  }

  void find(const Piece& piece, int64_t kv_head, KeyBlock& block) const {
    const auto [begin, end] = block.held;
    const int64_t first = piece.first_slot + block.index * kBlockKeys + begin;
    const Tensor& keys = op_.keys;
    const Tensor& values = op_.values;
    const int64_t key_step = keys.stride[1] * keys.item_size;
    const int64_t value_step = values.stride[1] * values.item_size;
    plan_.for_each_page(piece.page_origin, first, end - begin,
                        [&](int64_t done, int64_t page, int64_t offset, int64_t count) {
                          fill_evenly(block.keys + begin + done, count, keys.at(page, offset, kv_head), key_step);
                          fill_evenly(block.values + begin + done, count, values.at(page, offset, kv_head), value_step);
                        });
  }

  float* partial(const Query& query, int64_t head, int64_t index) const {
    const int64_t place = head * plan_.partial_blocks.size() + query.first_partial + index;
    return partials_ + place * RowResult::size(v_head_dim_);
  }

  void write(const RowResult& result, const Query& query, int64_t head) const {
    result.write_normalized(op_.out.dtype, op_.out.at(query.token, head), op_.sinks, head);
  }

  const PagedAttention& op_;
  const AttentionPlan& plan_;
  BiasTable bias_table_;
  int64_t v_head_dim_, heads_per_item_, parts_per_group_;
  float* partials_;  // [heads][partial results]
  Counter* counters_;
};

class Attention final : public FusingOp {
 public:
  Attention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values, AtomObject* plan,
            float scale, const Tensor& sinks, float soft_cap)
      : attention_{.out = out,
                   .queries = queries,
                   .keys = keys,
                   .values = values,
                   .sinks = sinks,
                   .plan = object_as<AttentionPlan>(plan),
                   .may_round = object_as<AttentionPlan>(plan).may_round(out.dtype),
                   .scale = scale,
                   .soft_cap = soft_cap} {
    attention_.check();
  }

  void run(Team& team) const override {
    attention_.plan.check_fits(attention_.queries.shape[0], attention_.keys);
    attention_.run(team);
    clear_padding(attention_.out, attention_.plan);
  }

 private:
  PagedAttention attention_;
};

}  // namespace

void PagedAttention::check() const {
  keys.expect_cache("keys", {kAny, plan.page_size, plan.num_kv_heads, kAny});
  values.expect_cache("values", {keys.shape[0], plan.page_size, plan.num_kv_heads, kAny});
  require(keys.dtype == values.dtype, "keys and values must have the same dtype");
  queries.expect_floats("queries", {kAny, plan.num_kv_heads * plan.group_size, keys.width()});
  out.expect_floats("out", {queries.shape[0], queries.shape[1], values.width()});
  if (sinks) sinks.expect_floats("sinks", {queries.shape[1]});
  if (!distance_bias) return;
  distance_bias.expect_floats("distance_bias", {queries.shape[1], kAny});
  require(distance_bias.width() % 2 == 1 && scale != 0, "distance_bias needs an odd width, and a scale other than 0");
}

void PagedAttention::run(Team& team) const {
  Scratch scratch;
  const PieceRunner runner(*this, scratch);
  team.account([&] { return runner.account(); });
  team.for_each(runner.num_items(), [&](int64_t item) { runner.attend(item); });
}

void clear_padding(const Tensor& out, const AttentionPlan& plan) {
  for (int64_t token = plan.num_real_tokens; token < out.shape[0]; token++)
    for (int64_t head = 0; head < out.shape[1]; head++)
      std::memset(out.at(token, head), 0, out.width() * out.item_size);
}

}  // namespace atom

AtomObject* atom_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values, AtomObject* plan,
                           float scale, AtomTensor sinks, float soft_cap) {
  return atom::create<atom::Attention>(out, queries, keys, values, plan, scale, sinks, soft_cap);
}
