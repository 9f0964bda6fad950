// An account of a step on its real threads: the time and the bytes of each phase.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "runtime/boundary.h"

namespace atom {

// What a phase does, and how many bytes of weights and caches it must read for that.
struct Account {
  std::string name = "other";
  int64_t bytes = 0;
};

class Ledger {
 public:
  // Names the next phase that has items.
  void open(Account account) { account_ = std::move(account); }

  void begin_phase() { leader_seconds_ += lap(); }

  // A phase without items is a prologue alone, and counts as the leader's work.
  void end_phase(bool has_items) {
    if (!has_items) return;
    AtomLedgerEntry& entry = entries.emplace_back();
    account_.name.copy(entry.name, sizeof entry.name - 1);
    entry.bytes = account_.bytes;
    entry.leader_seconds = std::exchange(leader_seconds_, 0);
    entry.seconds = lap();
    account_ = {};
  }

  std::vector<AtomLedgerEntry> entries;

 private:
  using Clock = std::chrono::steady_clock;

  double lap() {
    const Clock::time_point now = Clock::now();
    return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
  }

  Account account_;
  double leader_seconds_ = 0;
  Clock::time_point start_ = Clock::now();
};

}  // namespace atom
