// A request's rules of sampling, and the rows of a step that follow them.
#pragma once

#include <span>
#include <vector>

#include "decoding/scores.h"
#include "runtime/op.h"

namespace atom {

// The values of runtime/sampling.py.
enum Fault : int64_t { kNotFinite = -2, kAllBanned = -3, kOverflow = -4 };

using History = std::span<const int32_t>;

struct Rules : AtomObject {
  Rules(const AtomSampling& sampling, const Tensor& token_ids, int64_t num_prompt_tokens);

  // Everything before the thinking budget.
  void apply(const Scores& scores, History history) const;
  void force_closing(const Scores& scores, History history) const;

  const AtomSampling sampling;  // for its numbers, since the lists are copied
  const Tensor token_ids;

 private:
  using Tokens = std::vector<int64_t>;

  void keep_allowed(const Scores& scores) const;
  void add_bias(const Scores& scores) const;
  void penalize(const Scores& scores, History history) const;
  void ban_stops(const Scores& scores) const;
  void ban_bad_words(const Scores& scores, History output) const;

  const size_t num_prompt_tokens_;
  const Tokens allowed_, biased_, stops_, bad_word_tokens_, bad_word_ends_, opening_, natural_end_, closing_;
  std::vector<float> biases_;
};

struct SamplingPlan : AtomObject {
  std::vector<const Rules*> rows;
};

// An op that takes each row of scores with its request's rules and tokens.
class SamplingOp : public Op {
 public:
  // `copy` is optional, and has the shape of `scores`.
  SamplingOp(const Tensor& tokens, const Tensor& scores, AtomObject* plan, const Tensor& lengths, const Tensor& copy);
  void run(Team& team) const final;

 protected:
  // Returns what `tokens` gets.
  virtual int64_t run_row(int64_t row, const Scores& scores, const Rules& rules, History history) const = 0;

  Tensor tokens_, scores_, copy_;

 private:
  Tensor lengths_;
  const SamplingPlan& plan_;
};

void expect_scores(const Tensor& scores, const char* name, Shape shape);

}  // namespace atom
