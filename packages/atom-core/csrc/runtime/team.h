// The threads that run a step. One leads: it runs the ops, and hands their loops to the whole team as phases.
#pragma once

#include <algorithm>
#include <cstdint>

#include "vectors/vec.h"

namespace atom {

class Crew;

// A phase's loop body, with its type erased.
struct Job {
  const void* body;
  void (*run)(const void* body, int64_t item);
};

// The leader's handle on the team.
class Team {
 public:
  Team(Crew& crew, int64_t size) : crew_(crew), size_(size) {}

  // The threads to divide work for. Results may depend on this, but never on which thread takes which item.
  int64_t size() const { return size_; }

  // One phase: runs body(item) for each item below count, and returns when all are done. Rethrows an item's failure.
  // A thread takes consecutive items where it can, which keeps its prefetches useful.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run_phase(count, {&body, [](const void* erased, int64_t item) { (*static_cast<const Body*>(erased))(item); }});
  }

  // Runs body(first, end) over ranges of rows, each of about `row_size` cheap elements.
  // Work that costs less than a phase would stays with the leader.
  template <class Body>
  void for_rows(int64_t num_rows, int64_t row_size, const Body& body) {
    const int64_t worthwhile = std::max<int64_t>(1, num_rows * row_size / kElementsWorthAnItem);
    const int64_t count = std::min({worthwhile, num_rows, kItemsPerThread * size_});
    for_each(count, [&](int64_t item) { body(num_rows * item / count, num_rows * (item + 1) / count); });
  }

 private:
  static constexpr int64_t kElementsWorthAnItem = 8192;
  static constexpr int64_t kItemsPerThread = 4;

  void run_phase(int64_t count, Job job);

  Crew& crew_;
  int64_t size_;
};

}  // namespace atom
