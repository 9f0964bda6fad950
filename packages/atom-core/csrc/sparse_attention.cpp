#include "sparse_attention.h"

#include "attention.h"
#include "softmax_stream.h"

namespace atom {
namespace {

// Returns false if the indexer could not rank the token's rows.
bool list_keys(const SparseAttention& op, int64_t token, std::vector<const char*>& keys) {
  keys.clear();
  if (op.recent.plan)
    for (int64_t end = op.recent.visible(token), row = std::max<int64_t>(0, end - op.window); row < end; row++)
      keys.push_back(op.recent.at(token, row));
  if (!op.older.plan) return true;
  const int64_t visible = op.older.visible(token);
  for (int64_t i = 0; i < (op.selected ? op.selected.width() : visible); i++) {
    const int64_t row = op.selected ? op.selected.integer(token, i) : i;
    require(row < visible, "token ", token, " selects row ", row, ", but sees only ", visible);
    if (row >= 0) keys.push_back(op.older.at(token, row));
    else if (row == kUnranked) return false;
  }
  return true;
}

class SharedKeyAttention final : public Op {
 public:
  SharedKeyAttention(const Tensor& out, const Tensor& queries, const Tensor& recent, const AttentionPlan* recent_plan,
                     int64_t window, const Tensor& older, const AttentionPlan* older_plan, const Tensor& selected,
                     double scale, const Tensor& sinks)
      : out_(out), queries_(queries), attention_{{}, {}, window, selected, sinks, float(scale)} {
    queries.expect_floats("queries", {kAny, kAny, kAny});
    out.expect_floats("out", {queries.shape[0], queries.shape[1], queries.width()});
    attention_.recent = Rows("recent", recent, recent_plan, queries.width());
    require(window > 0 && attention_.recent.ratio == 1 && (!recent_plan->window || window <= recent_plan->window),
            "the cache of recent tokens must keep the window of ", window);
    if (older) attention_.older = Rows("older", older, older_plan, queries.width());
    require(!older || (older.dtype == recent.dtype && !older_plan->window),
            "the older rows need one dtype, and no window");
    if (selected) selected.expect_integers("selected", {queries.shape[0], kAny});
    if (sinks) sinks.expect_floats("sinks", {queries.shape[1]});
  }

  void run(Team& team) const override {
    const AttentionPlan& plan = *attention_.recent.plan;
    for (const Rows* rows : {&attention_.recent, &attention_.older})
      if (rows->plan) {
        rows->plan->check_fits(queries_.shape[0], rows->cache);
        require(rows->plan->real_tokens == plan.real_tokens, "the two plans are of different steps");
      }
    attention_.run(team, out_, queries_, plan.real_tokens, nullptr);
    clear_padding(team, out_, plan);
  }

 private:
  Tensor out_, queries_;
  SparseAttention attention_;
};

}  // namespace

void SparseAttention::run(Team& team, const Tensor& out, const Tensor& queries, int64_t count,
                          const int64_t* tokens) const {
  const Tensor& cache = (older.plan ? older : recent).cache;
  const int64_t heads = queries.shape[1], width = queries.width(), stride = padded_stride(width);
  if (count == 0 || heads == 0) return;
  // Threads divide a token's heads only as far as they must, since each widens the keys again.
  const int64_t each = std::min(round_up(ceil_div(heads, ceil_div(team.size(), count)), kLanes), 4 * kPanel);
  const int64_t runs = ceil_div(heads, each);
  team.for_each(count * runs, [&](int64_t item) {
    thread_local std::vector<const char*> keys;
    const int64_t i = item / runs, head = item % runs * each, rows = std::min(each, heads - head);
    const bool ranked = list_keys(*this, tokens ? tokens[i] : i, keys);
    const int64_t total = keys.size();
    const SoftmaxStream::Shape shape{rows, rows, total, 0, width, out.width()};
    float* wide = team.scratch(kBlockKeys * stride + SoftmaxStream::floats_needed(shape));
    SoftmaxStream stream(shape, wide + kBlockKeys * stride);
    for (int64_t r = 0; r < rows; r++) widen(queries.dtype, queries.at(i, head + r), width, stream.query(r));
    stream.start(scale);
    for (int64_t first = 0; first < total; first += kBlockKeys) {
      const int64_t block = std::min(kBlockKeys, total - first);
      Lookahead next;
      for (int64_t k = 0; k < block; k++) widen(cache.dtype, keys[first + k], width, wide + k * stride);
      for (int64_t k = first + block; k < std::min(total, first + 2 * kBlockKeys); k++)
        next.add(keys[k], width * cache.item_size);
      stream.absorb({wide, wide, stride, stride, first, block, next});
    }
    float* result = stream.finish();
    for (int64_t r = 0; r < rows; r++, result += result_stride(out.width())) {
      if (!ranked) totals_of(result, out.width()).weight = kNaN;
      write_normalized(result, out.width(), out.dtype, out.at(i, head + r), sinks, head + r);
    }
  });
}

extern "C" Object* atom_shared_key_attention(const Tensor& out, const Tensor& queries, const Tensor& recent,
                                             const AttentionPlan* recent_plan, int64_t window, const Tensor& older,
                                             const AttentionPlan* older_plan, const Tensor& selected, double scale,
                                             const Tensor& sinks) {
  return create<SharedKeyAttention>(out, queries, recent, recent_plan, window, older, older_plan, selected, scale,
                                    sinks);
}

}  // namespace atom
