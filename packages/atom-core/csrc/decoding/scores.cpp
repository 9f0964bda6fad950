#include "decoding/scores.h"

#include <algorithm>
#include <cmath>

namespace atom {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int64_t kFewEnoughToSort = 256;

// The tokens whose scores reach a floor.
struct Share {
  float floor = kInfinity;
  int64_t count = 0;
  double weight = 0;
};

Share share_from(const Scores& scores, float floor, const float* weights) {
  if (!weights) {
    const int64_t count = scores.count_at_least(floor);
    return {floor, count, double(count)};
  }
  Ints counts{};
  Vec sums{};
  scores.scan([&](int64_t first, Vec x) {
    counts -= x >= floor;
    sums += x >= floor ? load(weights + first) : Vec{};
  });
  return {floor, fold(counts, std::plus{})[0], sum(sums)};
}

}  // namespace

bool Scores::are_finite() const {
  Ints counts{};
  scan([&](int64_t, Vec x) { counts -= Vec(Bits(x) & 0x7fffffff) < kInfinity; });
  return fold(counts, std::plus{})[0] == size_;
}

float Scores::best() const {
  Vec largest = splat(-kInfinity);
  Ints nans{};
  scan([&](int64_t, Vec x) {
    largest = max(x, largest);
    nans |= x != x;
  });
  return max_lane(-nans) ? kNaN : max_lane(largest);
}

int64_t Scores::count_at_least(float floor) const {
  if (floor == -kInfinity) return size_;
  Ints counts{};
  scan([&](int64_t, Vec x) { counts -= x >= floor; });
  return fold(counts, std::plus{})[0];
}

template <class Matches, class Body>
void Scores::visit_blocks(Matches&& matches, Body&& body) const {
  constexpr int64_t kBlock = 8 * kLanes;  // most hold none, and are passed over at the speed of vectors
  for (int64_t first = 0; first < size_; first += kBlock) {
    const int64_t end = std::min(size_, first + kBlock);
    if (end - first == kBlock) {
      Ints hits{};
      ATOM_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes)
        hits |= matches(load(data_ + first + i));
      if (!max_lane(-hits)) continue;
    }
    for (int64_t token = first; token < end; token++) body(int32_t(token));
  }
}

std::vector<Ranked> Scores::between(float floor, float ceiling) const {
  std::vector<Ranked> found;
  const auto is_between = [&](auto x) { return (x >= floor) & (x < ceiling); };
  visit_blocks(is_between, [&](int32_t token) {
    if (is_between(data_[token])) found.push_back({data_[token], token});
  });
  std::sort(found.begin(), found.end());
  return found;
}

std::vector<Ranked> Scores::top(int64_t count) const {
  if (count == 0) return {};
  std::vector<Ranked> heap;  // its front is the last in the order
  for (int32_t token = 0; token < count; token++) heap.push_back({data_[token], token});
  std::make_heap(heap.begin(), heap.end());
  const auto is_better = [&](auto x) { return x > heap.front().score; };
  visit_blocks(is_better, [&](int32_t token) {
    if (token < count || !is_better(data_[token])) return;
    std::pop_heap(heap.begin(), heap.end());
    heap.back() = {data_[token], token};
    std::push_heap(heap.begin(), heap.end());
  });
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

// Sorting a vocabulary would take milliseconds. This bisects the distance below the best score, by the bits of that
// float, until few tokens lie between a floor that is too high and one that is low enough.
Ranked Scores::cut(float best, double target, const float* weights) const {
  Share too_few;
  Share enough = share_from(*this, kLowest, weights);
  target = std::min(target, enough.weight);
  int64_t too_near = -1;
  int64_t far_enough = std::bit_cast<int32_t>(kInfinity);
  const auto try_distance = [&](int32_t bits) {
    if (bits <= too_near || bits >= far_enough || enough.count - too_few.count <= kFewEnoughToSort) return false;
    const Share share = share_from(*this, std::max(kLowest, best - std::bit_cast<float>(bits)), weights);
    (share.weight >= target ? enough : too_few) = share;
    (share.weight >= target ? far_enough : too_near) = bits;
    return true;
  };
  for (float usual_bound : {32.0f, 1.0f / 32}) try_distance(std::bit_cast<int32_t>(usual_bound));
  while (try_distance((too_near + far_enough + 1) / 2)) {
  }

  const std::vector<Ranked> undecided = between(enough.floor, too_few.floor);
  double weight = too_few.weight;
  for (const Ranked& candidate : undecided) {
    weight += weights ? weights[candidate.token] : 1;
    if (weight >= target) return candidate;
  }
  return undecided.back();
}

}  // namespace atom
