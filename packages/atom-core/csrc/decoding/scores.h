// A row of float32 scores, one for each token of the vocabulary.
#pragma once

#include <vector>

#include "vectors/lanes.h"

namespace atom {

// Tokens are in order of falling score, and then of rising id.
struct Ranked {
  float score;
  int32_t token;

  bool operator<(const Ranked& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

class Scores {
 public:
  Scores(char* data, int64_t size) : data_(reinterpret_cast<float*>(data)), size_(size) {}

  int64_t size() const { return size_; }
  bool has(int64_t token) const { return token >= 0 && token < size_; }
  float& operator[](int64_t token) const { return data_[token]; }

  void ban(int64_t token) const {
    if (has(token)) data_[token] = -kInfinity;
  }

  // Calls body(first token, scores) for each vector. Lanes past the end are banned.
  template <class Body>
  ATOM_INLINE void scan(Body&& body) const {
    int64_t first = 0;
    for (; first + kLanes <= size_; first += kLanes) body(first, load(data_ + first));
    if (first < size_) body(first, tail(first));
  }

  // As `scan`, but the body returns the new scores.
  template <class Body>
  ATOM_INLINE void transform(Body&& body) const {
    int64_t first = 0;
    for (; first + kLanes <= size_; first += kLanes) store(data_ + first, body(first, load(data_ + first)));
    if (first < size_) store_first(data_ + first, body(first, tail(first)), size_ - first);
  }

  void copy_to(char* to) const { std::memcpy(to, data_, size_ * sizeof(float)); }
  bool are_finite() const;
  // NaN if any score is.
  float best() const;
  int64_t count_at_least(float floor) const;
  // The tokens from `floor` up to but not including `ceiling`, in order.
  std::vector<Ranked> between(float floor, float ceiling) const;
  // The first `count` tokens of the order, of which there must be as many. No score may be NaN.
  std::vector<Ranked> top(int64_t count) const;

  // The last token of the shortest start of the order whose weights reach `target`, or else the last that is not
  // banned. `best` must be finite. Without `weights`, which are padded to whole vectors, each token weighs 1.
  Ranked cut(float best, double target, const float* weights = nullptr) const;

 private:
  // Calls body(token) for each token for which matches(scores) is true, and for some of their neighbours.
  template <class Matches, class Body>
  void visit_blocks(Matches&& matches, Body&& body) const;

  ATOM_INLINE Vec tail(int64_t first) const {
    return lane_numbers() < float(size_ - first) ? load_first(data_ + first, size_ - first) : splat(-kInfinity);
  }

  float* data_;
  int64_t size_;
};

}  // namespace atom
