#include "attention/paged.h"

#include "attention/online_softmax.h"

namespace atom {
namespace {

using Piece = AttentionPlan::Piece;

// One call's work on the pieces of its plan.
class PieceRunner : PagedAttention {
 public:
  PieceRunner(const PagedAttention& attention, float* partials)
      : PagedAttention(attention),
        head_dim_(keys.width()),
        v_head_dim_(values.width()),
        values_in_keys_(values.data == keys.data && v_head_dim_ <= head_dim_ &&
                        std::equal(keys.stride, keys.stride + 3, values.stride)),
        partials_(partials) {}

  int64_t num_items() const { return plan.pieces.size() * plan.num_kv_heads; }

  void attend(int64_t item) const {
    const Piece& piece = piece_of(item);
    const int64_t kv_head = kv_head_of(item);
    const int64_t num_rows = piece.num_tokens * plan.group_size;
    Scratch scratch;
    OnlineSoftmax softmax(shape_of(piece), scratch);
    read_queries(softmax, piece, kv_head);
    // The next item is usually this thread's too.
    const bool is_last = item + 1 == num_items();
    add_keys(softmax, piece, kv_head, is_last ? nullptr : &piece_of(item + 1), kv_head_of(item + 1));
    softmax.finish();

    if (piece.partial_row != AttentionPlan::kNotSplit) {
      std::copy_n(softmax.results(), num_rows * RowResult::size(v_head_dim_), partial(kv_head, piece.partial_row));
      return;
    }
    for (int64_t row = 0; row < num_rows; row++) write_row(softmax.result(row), piece.first_token, kv_head, row);
  }

  void attend_pieces(int64_t token, int64_t kv_head, std::span<const Piece> pieces) const {
    const Piece query{.first_token = token,
                      .num_tokens = 1,
                      .position = plan.places[token].position,
                      .key_begin = 0,
                      .key_end = 0,
                      .page_origin = 0};
    Scratch scratch;
    OnlineSoftmax softmax(shape_of(query), scratch);
    read_queries(softmax, query, kv_head);
    for (size_t i = 0; i < pieces.size(); i++)
      add_keys(softmax, pieces[i], kv_head, i + 1 < pieces.size() ? &pieces[i + 1] : nullptr, kv_head);
    softmax.finish();
    for (int64_t row = 0; row < plan.group_size; row++) {
      if (pieces.empty()) softmax.result(row).row_sum() = kNaN;
      write_row(softmax.result(row), token, kv_head, row);
    }
  }

  // Merging goes by head, since a single request with one KV head may be all that there is.
  int64_t num_merged_heads() const { return plan.merges.size() * plan.num_kv_heads * plan.group_size; }

  void merge(int64_t index) const {
    const int64_t num_heads = plan.num_kv_heads * plan.group_size;
    const AttentionPlan::Merge& splits = plan.merges[index / num_heads];
    const int64_t kv_head = index % num_heads / plan.group_size;
    const int64_t num_rows = splits.num_tokens * plan.group_size;
    for (int64_t row = index % plan.group_size; row < num_rows; row += plan.group_size) {
      const RowResult merged(partial(kv_head, splits.partial_row + row), v_head_dim_);
      for (int64_t split = 1; split < splits.num_splits; split++)
        merged.merge({partial(kv_head, splits.partial_row + split * num_rows + row), v_head_dim_});
      write_row(merged, splits.first_token, kv_head, row);
    }
  }

 private:
  const Piece& piece_of(int64_t item) const { return plan.pieces[item % plan.pieces.size()]; }
  int64_t kv_head_of(int64_t item) const { return item / plan.pieces.size(); }

  // A token that sees ahead is placed that much later, with a window that much longer.
  OnlineSoftmax::Shape shape_of(const Piece& piece) const {
    return {.num_rows = piece.num_tokens * plan.group_size,
            .group_size = plan.group_size,
            .position = piece.position + piece.lead,
            .window = plan.window ? plan.window + piece.lead : 0,
            .head_dim = head_dim_,
            .v_head_dim = v_head_dim_};
  }

  void read_queries(OnlineSoftmax& softmax, const Piece& piece, int64_t kv_head) const {
    for (int64_t row = 0; row < piece.num_tokens * plan.group_size; row++)
      widen(queries.dtype, row_of(queries, piece.first_token, kv_head, row), head_dim_, softmax.query(row));
    softmax.start(scale, soft_cap);
  }

  // The start of any `next_piece` is prefetched beside the last block.
  void add_keys(OnlineSoftmax& softmax, const Piece& piece, int64_t kv_head, const Piece* next_piece,
                int64_t next_kv_head) const {
    const bool reads_in_place = softmax.has_few_rows() && head_dim_ % kLanes == 0 && v_head_dim_ % kLanes == 0;
    for (int64_t first_key = piece.key_begin; first_key < piece.key_end; first_key += kBlockKeys) {
      StoredBlock block;
      find_block(piece, kv_head, first_key, block);
      Lookahead next;
      if (first_key + kBlockKeys < piece.key_end) look_ahead(piece, kv_head, first_key + kBlockKeys, next);
      else if (next_piece) look_ahead(*next_piece, next_kv_head, next_piece->key_begin, next);
      if (reads_in_place) softmax.add_block(block, keys.dtype, next);
      else add_widened(softmax, block, next);
      next.prefetch_rest();
    }
  }

  void find_block(const Piece& piece, int64_t kv_head, int64_t first_key, StoredBlock& block) const {
    block.first_key = first_key;
    block.num_keys = std::min(kBlockKeys, piece.key_end - first_key);
    plan.for_each_key(piece, first_key, block.num_keys, [&](int64_t i, int64_t page, int64_t offset) {
      block.keys[i] = keys.at(page, offset, kv_head);
      block.values[i] = values.at(page, offset, kv_head);
    });
  }

  void look_ahead(const Piece& piece, int64_t kv_head, int64_t first_key, Lookahead& next) const {
    const int64_t num_keys = std::min(kBlockKeys, piece.key_end - first_key);
    plan.for_each_key(piece, first_key, num_keys, [&](int64_t, int64_t page, int64_t offset) {
      next.add(keys.at(page, offset, kv_head), head_dim_ * keys.item_size);
      if (!values_in_keys_) next.add(values.at(page, offset, kv_head), v_head_dim_ * values.item_size);
    });
  }

  void add_widened(OnlineSoftmax& softmax, const StoredBlock& block, Lookahead& next) const {
    const int64_t key_stride = padded_stride(head_dim_);
    const int64_t value_stride = values_in_keys_ ? key_stride : padded_stride(v_head_dim_);
    Scratch scratch;
    float* wide_keys = scratch.floats(kBlockKeys * key_stride);
    float* wide_values = values_in_keys_ ? wide_keys : scratch.floats(kBlockKeys * value_stride);
    with_cache_type(keys.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < block.num_keys; i++) {
        widen(reinterpret_cast<const T*>(block.keys[i]), head_dim_, wide_keys + i * key_stride);
        if (!values_in_keys_)
          widen(reinterpret_cast<const T*>(block.values[i]), v_head_dim_, wide_values + i * value_stride);
      }
    });
    softmax.add_block({.keys = wide_keys,
                       .values = wide_values,
                       .key_stride = key_stride,
                       .value_stride = value_stride,
                       .first_key = block.first_key,
                       .num_keys = block.num_keys},
                      next);
  }

  int64_t head_of(int64_t kv_head, int64_t row) const { return kv_head * plan.group_size + row % plan.group_size; }

  char* row_of(const Tensor& tensor, int64_t first_token, int64_t kv_head, int64_t row) const {
    return tensor.at(first_token + row / plan.group_size, head_of(kv_head, row));
  }

  float* partial(int64_t kv_head, int64_t row) const {
    return partials_ + (kv_head * plan.num_partial_rows + row) * RowResult::size(v_head_dim_);
  }

  void write_row(const RowResult& result, int64_t first_token, int64_t kv_head, int64_t row) const {
    result.write_normalized(out.dtype, row_of(out, first_token, kv_head, row), sinks, head_of(kv_head, row));
  }

  int64_t head_dim_, v_head_dim_;
  bool values_in_keys_;
  float* partials_;  // the results of split pieces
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
}

void PagedAttention::run(Team& team) const {
  Scratch scratch;
  start(team, scratch);
  team.finish_deferred();
}

void PagedAttention::start(Team& team, Scratch& scratch) const {
  const int64_t num_partial_rows = plan.num_kv_heads * plan.num_partial_rows;
  const PieceRunner runner(*this, scratch.floats(num_partial_rows * RowResult::size(values.width())));
  team.for_each(runner.num_items(), [&](int64_t item) { runner.attend(item); });
  if (plan.merges.empty()) return;
  const int64_t num_partial_floats = num_partial_rows * values.width();
  team.defer({.num_rows = runner.num_merged_heads(),
              .row_size = num_partial_floats / runner.num_merged_heads(),
              .body = [runner](int64_t first, int64_t end) {
                for (int64_t index = first; index < end; index++) runner.merge(index);
              }});
}

void PagedAttention::attend_token(int64_t token, int64_t kv_head, std::span<const Piece> pieces) const {
  PieceRunner(*this, /*partials=*/nullptr).attend_pieces(token, kv_head, pieces);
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
