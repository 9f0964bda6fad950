// What is reported about a row of scores besides its token.
#include "decoding/rules.h"
#include "vectors/math.h"

namespace atom {
namespace {

// The values of runtime/sampling.py.
constexpr int64_t kTop = -1;
constexpr int64_t kUnused = -2;

float log_sum_exp(const Scores& scores, float best) {
  Vec sums{};
  scores.scan([&](int64_t, Vec x) { sums += exp(x - best); });
  return std::log(sum(sums));
}

class Logprobs final : public Op {
 public:
  Logprobs(const AtomLogprobs& out, const Tensor& scores, const Tensor& tokens, const Tensor& asked, bool as_logits)
      : out_tokens_(out.tokens),
        values_(out.values),
        ranks_(out.ranks),
        scores_(scores),
        tokens_(tokens),
        asked_(asked),
        as_logits_(as_logits) {
    expect_scores(scores, "scores", {kAny, kAny});
    const int64_t num_rows = scores.shape[0];
    tokens.expect_integers("tokens", {num_rows});
    asked.expect_integers("asked", {num_rows, kAny});
    out_tokens_.expect_integers("out.tokens", {num_rows, 1 + asked.width()});
    expect_scores(values_, "out.values", {num_rows, 1 + asked.width()});
    ranks_.expect_integers("out.ranks", {num_rows});
    require(out_tokens_.dtype == ATOM_INT32 && ranks_.dtype == ATOM_INT32, "out.tokens and out.ranks must be int32");
  }

  void run(Team& team) const override {
    for (int64_t row = 0; row < scores_.shape[0]; row++) check_row(row);
    team.for_each(scores_.shape[0], [&](int64_t row) { run_row(row); });
  }

 private:
  int64_t num_top(int64_t row) const {
    int64_t count = 0;
    for (int64_t column = 0; column < asked_.width(); column++) count += asked_.integer(row, column) == kTop;
    return count;
  }

  void check_row(int64_t row) const {
    const int64_t vocab_size = scores_.width();
    require(tokens_.integer(row) < vocab_size, "token id ", tokens_.integer(row), " is outside the vocabulary");
    require(num_top(row) <= vocab_size, "more top tokens are asked for than the vocabulary has");
    for (int64_t column = 0; column < asked_.width(); column++) {
      const int64_t token = asked_.integer(row, column);
      require(token >= kUnused && token < vocab_size, "token id ", token, " is outside the vocabulary");
    }
  }

  void run_row(int64_t row) const {
    const auto report = [&](int64_t column, int32_t token, float value) {
      write(out_tokens_.at(row, column), token);
      write(values_.at(row, column), value);
    };
    const Scores scores(scores_.at(row), scores_.width());
    const int64_t chosen = tokens_.integer(row);
    const float best = scores.best();
    if (chosen < 0 || !std::isfinite(best)) {
      for (int64_t column = 0; column < values_.width(); column++) report(column, 0, kNaN);
      write(ranks_.at(row), int32_t{0});
      return;
    }
    const float log_total = as_logits_ ? 0 : log_sum_exp(scores, best);
    const auto value_of = [&](int64_t token) { return as_logits_ ? scores[token] : scores[token] - best - log_total; };
    report(0, chosen, value_of(chosen));
    write(ranks_.at(row), int32_t(scores.count_at_least(scores[chosen])));

    const std::vector<Ranked> top = scores.top(num_top(row));
    auto next_top = top.begin();
    for (int64_t column = 0; column < asked_.width(); column++) {
      int64_t token = asked_.integer(row, column);
      if (token == kTop) token = (next_top++)->token;
      if (token == kUnused) report(1 + column, 0, -kInfinity);
      else report(1 + column, token, value_of(token));
    }
  }

  Tensor out_tokens_, values_, ranks_, scores_, tokens_, asked_;
  bool as_logits_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_logprobs(AtomLogprobs out, AtomTensor scores, AtomTensor tokens, AtomTensor asked, bool as_logits) {
  return atom::create<atom::Logprobs>(out, scores, tokens, asked, as_logits);
}
