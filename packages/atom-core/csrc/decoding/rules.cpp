// The finite check, masks, biases and penalties.
#include "decoding/rules.h"

namespace atom {
namespace {

constexpr float kForced = 1e9f;

std::vector<int64_t> copy_of(const Tensor& list) {
  if (!list) return {};
  list.expect_integers("a list of tokens", {kAny});
  std::vector<int64_t> values(list.shape[0]);
  for (size_t i = 0; i < values.size(); i++) values[i] = list.integer(i);
  return values;
}

bool ends_with(History tokens, std::span<const int64_t> suffix) {
  return suffix.size() <= tokens.size() && std::ranges::equal(tokens.last(suffix.size()), suffix);
}

int64_t last_occurrence(History tokens, std::span<const int64_t> marker) {
  const auto found = std::ranges::find_end(tokens, marker);
  return found.empty() ? -1 : found.begin() - tokens.begin();
}

std::vector<Ranked> scores_of(const Scores& scores, std::span<const int64_t> tokens) {
  std::vector<Ranked> saved;
  for (int64_t token : tokens)
    if (scores.has(token)) saved.push_back({scores[token], int32_t(token)});
  return saved;
}

void restore(const Scores& scores, std::span<const Ranked> saved) {
  for (const Ranked& one : saved) scores[one.token] = one.score;
}

class ApplyRules final : public SamplingOp {
 public:
  ApplyRules(const Tensor& tokens, const Tensor& scores, AtomObject* plan, const Tensor& lengths, const Tensor& masks,
             const Tensor& banned, const Tensor& raw)
      : SamplingOp(tokens, scores, plan, lengths, raw), masks_(masks), banned_(copy_of(banned)) {
    if (masks) masks.expect_integers("masks", {scores.shape[0], ceil_div(scores.width(), 32)});
    require(!masks || masks.dtype == ATOM_INT32, "masks must be int32");
  }

 private:
  int64_t run_row(int64_t row, const Scores& scores, const Rules& rules, History history) const override {
    if (!scores.are_finite()) return kNotFinite;
    for (int64_t token : banned_) scores.ban(token);
    if (copy_) scores.copy_to(copy_.at(row));
    if (masks_) apply_mask(row, scores);
    rules.apply(scores, history);
    return 0;
  }

  void apply_mask(int64_t row, const Scores& scores) const {
    const Bits lane_bits = (Bits{} + 1) << Bits(to_ints(lane_numbers()));
    scores.transform([&](int64_t first, Vec x) {
      const uint32_t word = read<uint32_t>(masks_.at(row, first / 32)) >> first % 32;
      return (lane_bits & word) != 0 ? x : splat(-kInfinity);
    });
  }

  Tensor masks_;
  std::vector<int64_t> banned_;
};

}  // namespace

Rules::Rules(const AtomSampling& sampling, const Tensor& token_ids, int64_t num_prompt_tokens)
    : sampling(sampling),
      token_ids(token_ids),
      num_prompt_tokens_(num_prompt_tokens),
      allowed_(copy_of(sampling.allowed_tokens)),
      biased_(copy_of(sampling.biased_tokens)),
      stops_(copy_of(sampling.stop_tokens)),
      bad_word_tokens_(copy_of(sampling.bad_word_tokens)),
      bad_word_ends_(copy_of(sampling.bad_word_ends)),
      opening_(copy_of(sampling.opening)),
      natural_end_(copy_of(sampling.natural_end)),
      closing_(copy_of(sampling.closing)) {
  token_ids.expect_integers("token_ids", {kAny});
  require(token_ids.dtype == ATOM_INT32 && token_ids.stride[0] == 1, "token_ids must be contiguous int32");
  require(num_prompt_tokens >= 0, "num_prompt_tokens is negative");
  require(sampling.temperature >= 0 && sampling.top_k >= 0, "temperature and top_k cannot be negative");
  require(sampling.min_p <= 1, "min_p cannot be above 1");
  require(sampling.thinking_tokens < 0 || !closing_.empty(), "a thinking budget needs a closing");
  const bool ends_fit = bad_word_ends_.empty() ||
                        (bad_word_ends_.front() >= 0 && bad_word_ends_.back() <= int64_t(bad_word_tokens_.size()));
  require(ends_fit && std::ranges::is_sorted(bad_word_ends_), "bad_word_ends must rise, and stay within their tokens");
  const Tensor biases = sampling.biases;
  if (!biased_.empty()) biases.expect_floats("biases", {int64_t(biased_.size())});
  for (size_t i = 0; i < biased_.size(); i++) biases_.push_back(biases.number(i));
}

void Rules::apply(const Scores& scores, History history) const {
  const History output = history.subspan(std::min(num_prompt_tokens_, history.size()));
  if (!allowed_.empty()) keep_allowed(scores);
  if (!sampling.bias_last) add_bias(scores);
  if (sampling.repetition_penalty != 1 || sampling.frequency_penalty || sampling.presence_penalty)
    penalize(scores, history);
  if (sampling.bias_last) add_bias(scores);
  if (int64_t(output.size()) < sampling.min_tokens) ban_stops(scores);
  ban_bad_words(scores, output);
}

void Rules::keep_allowed(const Scores& scores) const {
  const std::vector<Ranked> saved = scores_of(scores, allowed_);
  scores.transform([](int64_t, Vec) { return splat(-kInfinity); });
  restore(scores, saved);
}

void Rules::add_bias(const Scores& scores) const {
  for (size_t i = 0; i < biased_.size(); i++)
    if (scores.has(biased_[i])) scores[biased_[i]] += biases_[i];
}

// Touches only the counts of tokens that have been seen, so its cost does not grow with the vocabulary.
void Rules::penalize(const Scores& scores, History history) const {
  constexpr int32_t kPenalized = -1;
  const History output = history.subspan(std::min(num_prompt_tokens_, history.size()));
  const History seen = sampling.penalizes_prompt ? history : output;
  Scratch scratch;
  int32_t* counts = scratch.take<int32_t>(scores.size());
  for (int32_t token : seen)
    if (scores.has(token)) counts[token] = 0;
  for (int32_t token : output)
    if (scores.has(token)) counts[token]++;

  const float penalty = sampling.repetition_penalty;
  const auto damped = [&](float score) { return score > 0 ? score / penalty : score * penalty; };
  for (int32_t token : seen) {
    if (!scores.has(token) || counts[token] == kPenalized) continue;
    const float loss = counts[token] ? sampling.frequency_penalty * counts[token] + sampling.presence_penalty : 0;
    scores[token] = sampling.bias_last ? damped(scores[token] - loss) : damped(scores[token]) - loss;
    counts[token] = kPenalized;
  }
}

void Rules::ban_stops(const Scores& scores) const {
  const std::vector<Ranked> saved = scores_of(scores, stops_);
  for (int64_t token : stops_) scores.ban(token);
  if (sampling.stops_if_forced && scores.best() == -kInfinity) restore(scores, saved);
}

void Rules::ban_bad_words(const Scores& scores, History output) const {
  int64_t start = 0;
  for (int64_t end : bad_word_ends_) {
    const auto word = std::span(bad_word_tokens_).subspan(start, end - start);
    if (!word.empty() && ends_with(output, word.first(word.size() - 1))) scores.ban(word.back());
    start = end;
  }
}

void Rules::force_closing(const Scores& scores, History history) const {
  if (sampling.thinking_tokens < 0) return;
  const int64_t opened = last_occurrence(history, opening_);
  if (opened <= last_occurrence(history, natural_end_)) return;
  if (int64_t(history.size() - opened - opening_.size()) < sampling.thinking_tokens) return;
  size_t written = closing_.size() - 1;
  while (!ends_with(history, std::span(closing_).first(written))) written--;
  if (scores.has(closing_[written])) scores[closing_[written]] = kForced;
}

void expect_scores(const Tensor& scores, const char* name, Shape shape) {
  scores.expect_floats(name, shape);
  require(scores.dtype == ATOM_FLOAT32, name, " must be float32");
  require(scores.width() > 0 && scores.width() <= INT32_MAX, name, " cannot have ", scores.width(), " columns");
}

SamplingOp::SamplingOp(const Tensor& tokens, const Tensor& scores, AtomObject* plan, const Tensor& lengths,
                       const Tensor& copy)
    : tokens_(tokens), scores_(scores), copy_(copy), lengths_(lengths), plan_(object_as<SamplingPlan>(plan)) {
  expect_scores(scores, "scores", {kAny, kAny});
  if (copy) expect_scores(copy, "the copy of scores", {scores.shape[0], scores.width()});
  tokens.expect_integers("tokens", {scores.shape[0]});
  require(tokens.dtype == ATOM_INT64, "tokens must be int64");
  lengths.expect_integers("lengths", {scores.shape[0]});
}

void SamplingOp::run(Team& team) const {
  const int64_t num_rows = scores_.shape[0];
  require(num_rows == int64_t(plan_.rows.size()), "scores has ", num_rows, " rows, but its plan ", plan_.rows.size());
  for (int64_t row = 0; row < num_rows; row++) {
    const int64_t length = lengths_.integer(row);
    require(length > 0 && length <= plan_.rows[row]->token_ids.shape[0], "row ", row, " has no ", length, " tokens");
  }
  team.for_each(num_rows, [&](int64_t row) {
    const Rules& rules = *plan_.rows[row];
    const History history(reinterpret_cast<const int32_t*>(rules.token_ids.data), lengths_.integer(row));
    write(tokens_.at(row), run_row(row, Scores(scores_.at(row), scores_.width()), rules, history));
  });
}

}  // namespace atom

AtomObject* atom_sampling_rules(AtomSampling sampling, AtomTensor token_ids, int64_t num_prompt_tokens) {
  return atom::create<atom::Rules>(sampling, token_ids, num_prompt_tokens);
}

AtomObject* atom_sampling_plan() { return atom::create<atom::SamplingPlan>(); }

bool atom_update_sampling_plan(AtomObject* plan, AtomObject** rows, int64_t num_rows) {
  return atom::succeeds([&] {
    std::vector<const atom::Rules*> rules;
    for (AtomObject* row : std::span(rows, num_rows)) rules.push_back(&atom::object_as<atom::Rules>(row));
    atom::object_as<atom::SamplingPlan>(plan).rows = std::move(rules);
  });
}

AtomObject* atom_apply_rules(AtomTensor tokens, AtomTensor scores, AtomObject* plan, AtomTensor lengths,
                             AtomTensor masks, AtomTensor banned, AtomTensor raw) {
  return atom::create<atom::ApplyRules>(tokens, scores, plan, lengths, masks, banned, raw);
}
