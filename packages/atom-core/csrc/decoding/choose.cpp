// The temperature, min_p, top_k, top_p and the draw.
#include "decoding/rules.h"
#include "vectors/math.h"

namespace atom {
namespace {

constexpr float kBannedBelow = -1e6f;
constexpr int64_t kBucket = 256;
constexpr uint64_t kFirstTokenEntrant = uint64_t{1} << 32;

// The output of SplitMix64 (Steele et al., 2014) at this count.
uint64_t mix(uint64_t counter) {
  uint64_t bits = (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// Each entrant wins in proportion to its weight.
int64_t race(std::span<const float> weights, uint64_t first_counter) {
  int64_t winner = 0;
  double fastest = 0;
  for (size_t entrant = 0; entrant < weights.size(); entrant++) {
    if (weights[entrant] == 0) continue;
    const double uniform = ((mix(first_counter + entrant) >> 12) + 0.5) * 0x1p-52;
    const double speed = weights[entrant] / -std::log(uniform);
    if (speed > fastest) {
      fastest = speed;
      winner = entrant;
    }
  }
  return winner;
}

// A row of scores, and each token's probability times a constant.
class Distribution {
 public:
  Distribution(const Scores& scores, float best, Scratch& scratch)
      : scores_(scores),
        best_(best),
        num_buckets_(ceil_div(scores.size(), kBucket)),
        weights_(scratch.floats(num_buckets_ * kBucket)),
        bucket_weights_(scratch.floats(num_buckets_)) {
    std::fill(weights_ + scores.size(), weights_ + num_buckets_ * kBucket, 0.0f);
    scores.scan([&](int64_t first, Vec x) { store(weights_ + first, exp(x - best)); });
  }

  void keep_min_p(float min_p) {
    if (min_p > 0) keep_up_to({best_ + std::log(min_p), INT32_MAX});
  }

  void keep_top_k(int64_t top_k) {
    if (top_k > 0 && top_k < scores_.size()) keep_up_to(scores_.cut(best_, top_k));
  }

  void keep_top_p(double top_p) {
    if (top_p >= 1) return;
    double total = 0;
    for (float weight : sum_buckets()) total += weight;
    // Above 0, so that the likeliest token always stays.
    keep_up_to(scores_.cut(best_, std::max(top_p * total, 0x1p-100), weights_));
  }

  int64_t draw(uint64_t seed, int64_t position) {
    const uint64_t key = mix(mix(seed) + position);
    const int64_t start = race(sum_buckets(), key) * kBucket;
    return start + race({weights_ + start, kBucket}, key + kFirstTokenEntrant + start);
  }

 private:
  void keep_up_to(Ranked last) {
    const Ints lanes = to_ints(lane_numbers());
    scores_.transform([&](int64_t first, Vec x) {
      const Ints is_kept = (x > last.score) | ((x == last.score) & (lanes + int32_t(first) <= last.token));
      store(weights_ + first, is_kept ? load(weights_ + first) : Vec{});
      return is_kept ? x : splat(-kInfinity);
    });
  }

  std::span<const float> sum_buckets() {
    for (int64_t bucket = 0; bucket < num_buckets_; bucket++) {
      Vec sums{};
      ATOM_UNROLL for (int64_t i = 0; i < kBucket; i += kLanes)
        sums += load(weights_ + bucket * kBucket + i);
      bucket_weights_[bucket] = sum(sums);
    }
    return {bucket_weights_, size_t(num_buckets_)};
  }

  Scores scores_;
  float best_;
  int64_t num_buckets_;
  float *weights_, *bucket_weights_;
};

class Choose final : public SamplingOp {
 public:
  using SamplingOp::SamplingOp;

 private:
  int64_t run_row(int64_t row, const Scores& scores, const Rules& rules, History history) const override {
    if (const int64_t fault = tokens_.integer(row); fault < 0) return fault;
    const AtomSampling& sampling = rules.sampling;
    rules.force_closing(scores, history);
    float best = scores.best();
    if (best < kBannedBelow) return kAllBanned;
    if (sampling.temperature != 0 && sampling.temperature != 1) {
      scores.transform([&](int64_t, Vec x) { return x / sampling.temperature; });
      best = std::isnan(best) ? best : scores.best();
    }
    if (!std::isfinite(best)) return kOverflow;
    if (copy_) scores.copy_to(copy_.at(row));
    if (sampling.temperature == 0) return scores.between(best, kInfinity).front().token;

    Scratch scratch;
    Distribution distribution(scores, best, scratch);
    if (sampling.top_p_first) distribution.keep_top_p(sampling.top_p);
    distribution.keep_min_p(sampling.min_p);
    distribution.keep_top_k(sampling.top_k);
    if (!sampling.top_p_first) distribution.keep_top_p(sampling.top_p);
    return distribution.draw(sampling.seed, history.size() - 1);
  }
};

}  // namespace
}  // namespace atom

AtomObject* atom_choose(AtomTensor tokens, AtomTensor scores, AtomObject* plan, AtomTensor lengths,
                        AtomTensor tempered) {
  return atom::create<atom::Choose>(tokens, scores, plan, lengths, tempered);
}
