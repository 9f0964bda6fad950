// Attention in both directions, with no cache. The keys are one page.
#include "attention/wide.h"

namespace atom {
namespace {

class UnmaskedAttention : public Op {
 public:
  UnmaskedAttention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values, float scale,
                    bool rounds_activations)
      : plan_(queries.shape[1], keys.shape[2], /*page_size=*/keys.shape[1], /*window=*/0, /*num_threads=*/1,
              rounds_activations),
        attention_{.out = out,
                   .queries = queries,
                   .keys = keys,
                   .values = values,
                   .sinks = {},
                   .plan = plan_,
                   .may_round = plan_.may_round(out.dtype),
                   .scale = scale} {
    attention_.check();
    require(keys.shape[0] == 1, "keys must be one page");
    plan_.pages = {0};
  }

 protected:
  struct Range {
    int64_t begin, end;
  };

  // Queries must come in order. With a `window`, a query sees only the keys that are less than that far from it.
  void let_see(Range queries, Range keys, int64_t window = 0) const {
    constexpr int64_t kPieceRows = 256;
    // In a window, most rows of a long piece would see nothing of each of its blocks.
    const int64_t tokens_per_piece = ceil_div(window ? kBlockKeys : kPieceRows, plan_.group_size);
    const int64_t num_keys = keys.end - keys.begin;
    const auto seen_by = [&](int64_t token) -> KeyRange {
      if (!window || window >= num_keys) return {.begin = 0, .end = num_keys};
      const int64_t position = token - keys.begin;
      return {.begin = std::max<int64_t>(0, position - window + 1), .end = std::min(num_keys, position + window)};
    };
    for (int64_t token = queries.begin; token < queries.end; token++)
      plan_.queries.push_back({.token = token, .seen = seen_by(token)});
    for (int64_t first = queries.begin; first < queries.end; first += tokens_per_piece) {
      const int64_t count = std::min(tokens_per_piece, queries.end - first);
      plan_.pieces.push_back({.first_query = first,
                              .num_queries = count,
                              .keys = {.begin = seen_by(first).begin, .end = seen_by(first + count - 1).end},
                              .page_origin = 0,
                              .first_slot = keys.begin});
    }
  }

  mutable AttentionPlan plan_;
  PagedAttention attention_;
};

class FullAttention final : public UnmaskedAttention {
 public:
  FullAttention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values, float scale,
                bool rounds_activations)
      : UnmaskedAttention(out, queries, keys, values, scale, rounds_activations) {
    let_see({0, queries.shape[0]}, {0, keys.shape[1]});
  }

  void run(Team& team) const override {
    if (suits_wide(attention_)) attend_wide(team, attention_);
    else attention_.run(team);
  }
};

class PackedAttention final : public UnmaskedAttention {
 public:
  PackedAttention(const Tensor& out, const Tensor& queries, const Tensor& keys, const Tensor& values,
                  const Tensor& sequence_ends, float scale, int64_t window, const Tensor& distance_bias,
                  bool rounds_activations)
      : UnmaskedAttention(out, queries, keys, values, scale, rounds_activations),
        ends_(sequence_ends),
        window_(window) {
    require(window >= 0, "window must not be negative");
    attention_.distance_bias = distance_bias;
    attention_.check();
    keys.expect_shape("keys", {1, queries.shape[0], kAny, kAny});
    sequence_ends.expect_integers("sequence_ends", {kAny});
  }

  void run(Team& team) const override {
    const int64_t num_tokens = attention_.queries.shape[0];
    plan_.queries.clear();
    plan_.pieces.clear();
    Range sequence{0, 0};
    for (int64_t i = 0; i < ends_.shape[0]; i++) {
      sequence = {sequence.end, ends_.integer(i)};
      require(sequence.begin <= sequence.end && sequence.end <= num_tokens,
              "sequence_ends must rise, and stay within the ", num_tokens, " tokens");
      let_see(sequence, sequence, window_);
    }
    plan_.num_real_tokens = sequence.end;
    attention_.run(team);
    clear_padding(attention_.out, plan_);
  }

 private:
  Tensor ends_;
  int64_t window_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_full_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values, float scale,
                                bool rounds_activations) {
  return atom::create<atom::FullAttention>(out, queries, keys, values, scale, rounds_activations);
}

AtomObject* atom_packed_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values,
                                  AtomTensor sequence_ends, float scale, int64_t window, AtomTensor distance_bias,
                                  bool rounds_activations) {
  return atom::create<atom::PackedAttention>(out, queries, keys, values, sequence_ends, scale, window, distance_bias,
                                             rounds_activations);
}
