// The order in which float matmuls sum, which is that of a dot product in vectors.
//
// A row is cut into segments. In a segment, each lane sums its own words in order, and then the lanes are added
// pairwise, neighbours first. The segments' sums are added in order. Panels follow this order too, so that a token has
// the same bits among many as it has alone.
//
// FP8 in pairs is summed without its scales. A lane sums its words of each span from zero, and adds that times the
// span's scale to its sum of the segment.
#pragma once

#include <algorithm>

#include "vectors/tiles.h"

namespace atom {

// As many as let the rows of an OuterTile stay in L1.
constexpr int64_t kSegmentWords = 24 * 1024 / sizeof(float) / kOuterRows;

constexpr int64_t kSpanColumns = 128;
constexpr int64_t kSpanVectors = kSpanColumns / (2 * kLanes);

// Evenly spaced words of a panel.
struct Places {
  int64_t first, step;
};

// Where a panel holds the vector that starts at `word` of a row. The words of one lane of a segment lie together.
constexpr Places places_of_vector(int64_t word, int64_t num_words) {
  const int64_t segment = word / kSegmentWords * kSegmentWords;
  const int64_t words_per_lane = ceil_div(std::min(kSegmentWords, num_words - segment), kLanes);
  return {.first = segment + (word - segment) / kLanes, .step = words_per_lane};
}

}  // namespace atom
