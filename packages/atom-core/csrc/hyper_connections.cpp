// A residual stream of several lanes: what a block reads from them, and how its update goes back.
#include <cmath>

#include "team.h"

namespace atom {
namespace {

constexpr int64_t kMostStreams = 16;

void check_streams(const Tensor& streams) {
  streams.expect_floats("streams", {kAny, kAny, kAny});
  require(streams.shape[1] > 0 && streams.shape[1] <= kMostStreams, "there may be 1 to ", kMostStreams, " streams");
}

// Sum of rows[i] * factors[i * step], for `count` rows that lie `padded` floats apart.
void blend(const float* rows, int64_t padded, const float* factors, int64_t step, int64_t count, float* to) {
  for (int64_t c = 0; c < padded; c += kLanes) {
    Vec total{};
    for (int64_t i = 0; i < count; i++) total += load(rows + i * padded + c) * factors[i * step];
    store(to + c, total);
  }
}

class ReadStreams final : public Op {
 public:
  ReadStreams(const Tensor& out, const Tensor& mixing, const Tensor& streams, const Tensor& logits, const Tensor& base,
              const Tensor& scales, double norm_epsilon, double epsilon, int64_t rounds)
      : out_(out),
        mixing_(mixing),
        streams_(streams),
        logits_(logits),
        base_(base),
        scales_(scales),
        norm_epsilon_(norm_epsilon),
        epsilon_(epsilon),
        rounds_(rounds) {
    check_streams(streams);
    const int64_t tokens = streams.shape[0], n = streams.shape[1];
    out.expect_floats("out", {tokens, streams.width()});
    if (mixing) mixing.expect_floats("mixing", {tokens, n * (n + 1)});
    logits.expect_floats("logits", {tokens, mixing ? n * (n + 2) : n});
    base.expect_floats("base", {logits.width()});
    scales.expect_floats("scales", {mixing ? 3 : 1});
  }

  void run(Team& team) const override {
    const int64_t n = streams_.shape[1], width = streams_.width(), padded = round_up(width, kLanes);
    const int64_t count = logits_.width(), room = round_up(count, kLanes) + kLanes;
    float *rows = team.scratch((n + 1) * padded + 3 * room), *out = rows + n * padded, *mix = out + padded;
    float *base = mix + room, *scales = base + room;
    widen(base_.dtype, base_.data, count, base), widen(scales_.dtype, scales_.data, scales_.width(), scales);
    team.for_each_row(streams_.shape[0], [&](int64_t token) {
      Vec squares{};
      for (int64_t i = 0; i < n; i++) widen(streams_.dtype, streams_.at(token, i), width, rows + i * padded);
      for (int64_t c = 0; c < n * padded; c += kLanes) squares += load(rows + c) * load(rows + c);
      const float norm = 1.0f / std::sqrt(sum(squares) / (n * width) + norm_epsilon_);
      widen(logits_.dtype, logits_.at(token), count, mix);
      for (int64_t i = 0; i < count; i++) mix[i] = mix[i] * norm * scales[std::min<int64_t>(i / n, 2)] + base[i];
      for (int64_t i = 0; i < n; i++) mix[i] = 1 / (1 + std::exp(-mix[i])) + epsilon_;
      blend(rows, padded, mix, 1, n, out);
      narrow(out, width, out_.dtype, out_.at(token));
      if (!mixing_) return;
      for (int64_t i = n; i < 2 * n; i++) mix[i] = 2 / (1 + std::exp(-mix[i]));
      balance(mix + 2 * n, n);
      narrow(mix + n, n * (n + 1), mixing_.dtype, mixing_.at(token));
    });
  }

 private:
  // A softmax of each row, then Sinkhorn's rounds towards rows and columns that all sum to 1.
  void balance(float* matrix, int64_t n) const {
    auto normalize = [&](int64_t across, int64_t along, float epsilon) {
      for (float* line = matrix; line < matrix + n * across; line += across) {
        float total = 0;
        for (int64_t i = 0; i < n; i++) total += line[i * along];
        for (int64_t i = 0; i < n; i++) line[i * along] /= total + epsilon;
      }
    };
    for (float* row = matrix; row < matrix + n * n; row += n) {
      const float peak = *std::max_element(row, row + n);
      for (int64_t i = 0; i < n; i++) row[i] = std::exp(row[i] - peak);
    }
    normalize(n, 1, 0);
    for (int64_t i = 0; i < n * n; i++) matrix[i] += epsilon_;
    normalize(1, n, epsilon_);
    for (int64_t round = 1; round < rounds_; round++) normalize(n, 1, epsilon_), normalize(1, n, epsilon_);
  }

  Tensor out_, mixing_, streams_, logits_, base_, scales_;
  float norm_epsilon_, epsilon_;
  int64_t rounds_;
};

class UpdateStreams final : public Op {
 public:
  UpdateStreams(const Tensor& streams, const Tensor& update, const Tensor& mixing)
      : streams_(streams), update_(update), mixing_(mixing) {
    check_streams(streams);
    update.expect_floats("update", {streams.shape[0], streams.width()});
    mixing.expect_floats("mixing", {streams.shape[0], streams.shape[1] * (streams.shape[1] + 1)});
  }

  void run(Team& team) const override {
    const int64_t n = streams_.shape[1], width = streams_.width(), padded = round_up(width, kLanes);
    float *rows = team.scratch((n + 2) * padded + round_up(mixing_.width(), kLanes)), *out = rows + (n + 1) * padded;
    float* mix = out + padded;
    team.for_each_row(streams_.shape[0], [&](int64_t token) {
      widen(mixing_.dtype, mixing_.at(token), mixing_.width(), mix);
      widen(update_.dtype, update_.at(token), width, rows);
      for (int64_t i = 0; i < n; i++) widen(streams_.dtype, streams_.at(token, i), width, rows + (i + 1) * padded);
      for (int64_t i = 0; i < n; i++) {
        blend(rows, padded, mix + i, n, n + 1, out);
        narrow(out, width, streams_.dtype, streams_.at(token, i));
      }
    });
  }

 private:
  Tensor streams_, update_, mixing_;
};

}  // namespace

extern "C" Object* atom_hc_pre(const Tensor& out, const Tensor& mixing, const Tensor& streams,
                                     const Tensor& logits, const Tensor& base, const Tensor& scales,
                                     double norm_epsilon, double epsilon, int64_t rounds) {
  return create<ReadStreams>(out, mixing, streams, logits, base, scales, norm_epsilon, epsilon, rounds);
}

extern "C" Object* atom_hc_post(const Tensor& streams, const Tensor& update, const Tensor& mixing) {
  return create<UpdateStreams>(streams, update, mixing);
}

}  // namespace atom
