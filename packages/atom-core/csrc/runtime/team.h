// The threads that run a step. One leads: it runs the ops, and hands their loops to the whole team as phases.
#pragma once

#include <algorithm>
#include <span>

#include "runtime/executor.h"
#include "runtime/ledger.h"
#include "runtime/prologue.h"

namespace atom {

// The leader's handle on the team.
class Team {
 public:
  Team(Executor& executor, int64_t size, Ledger* ledger = nullptr)
      : executor_(executor), size_(size), ledger_(ledger) {}

  void run_ops(std::span<AtomObject*> ops);

  // The threads to divide work for. No result depends on this.
  int64_t size() const { return size_; }

  // In a profile, `describe()` gives the Account of the next phase.
  template <class Describe>
  void account(Describe&& describe) {
    if (ledger_) ledger_->open(describe());
  }

  // One phase: any deferred work, and then body(item) for each item below count. Returns when all are done.
  // A thread takes consecutive items where it can, which keeps its prefetches useful.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run_phase(Job::of(count, body));
  }

  // A phase that runs body(first, end) over ranges of rows, each of about `row_size` cheap elements.
  template <class Body>
  void for_rows(int64_t num_rows, int64_t row_size, const Body& body) {
    const int64_t worthwhile = std::max<int64_t>(1, num_rows * row_size / kElementsWorthAnItem);
    const int64_t count = std::min({worthwhile, num_rows, kItemsPerThread * size_});
    for_each(count, [&](int64_t item) { body(num_rows * item / count, num_rows * (item + 1) / count); });
  }

  // Leaves light work to the prologue of the next phase. Whatever it refers to must last until then.
  void defer(RowWork work);
  // Makes a phase of the deferred work, for a leader that needs its results.
  void finish_deferred();

 private:
  static constexpr int64_t kElementsWorthAnItem = 8192;
  static constexpr int64_t kItemsPerThread = 4;

  void run_phase(Job items);

  Executor& executor_;
  int64_t size_;
  Ledger* ledger_;
  Prologue deferred_;
};

}  // namespace atom
