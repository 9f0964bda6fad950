#include "runtime/crew.h"

#include <utility>

#include "runtime/boundary.h"

namespace atom {

Crew::Crew(int64_t num_threads) : cursors_(num_threads), neighbourhoods_(ceil_div(num_threads, kNeighbours)) {}

void Crew::run_phase(Job prologue, Job items) {
  if (cursors_.size() == 1 || (items.count == 1 && prologue.count <= 1)) {
    for (const Job& job : {prologue, items})
      for (int64_t index = 0; index < job.count; index++) job.run(index);
    return;
  }
  require(items.count <= UINT32_MAX, "a phase cannot have ", items.count, " items");
  const Phase phase{.number = phase_.load().number + 1, .count = uint32_t(items.count)};
  prologue_ = prologue;
  items_ = items;
  if (prologue.count > 0) {
    parts_claimed_.store(0, std::memory_order_relaxed);
    parts_done_.store(0, std::memory_order_relaxed);
    prologue_is_done_.store(false, std::memory_order_relaxed);
  }
  items_announced_ += items.count;
  phase_ = phase;
  announced_.notify();

  work(0, phase);
  progressed_.wait([&] { return items_done() == items_announced_; });
  if (failed_) {
    failed_ = false;  // the crew may go on to other ops
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void Crew::dismiss() {
  phase_ = Phase{.number = kDismissed, .count = 0};
  announced_.notify();
}

void Crew::help(int64_t thread) {
  Phase phase{};
  while (true) {
    const uint32_t finished = phase.number;
    announced_.wait([&] {
      phase = phase_;
      return phase.number != finished;
    });
    if (phase.number == kDismissed) return;
    work(thread, phase);
  }
}

void Crew::work(int64_t thread, Phase phase) {
  const int64_t num_neighbourhoods = neighbourhoods_.size();
  const int64_t home = thread / kNeighbours;
  for (int64_t distance = 0; distance < num_neighbourhoods; distance++) {
    const int64_t index = (home + distance) % num_neighbourhoods;
    Neighbourhood& visited = neighbourhoods_[index];
    if (distance > 0 && visited.drained_phase.load(std::memory_order_relaxed) == phase.number) continue;

    const int64_t first_owner = index * kNeighbours;
    const int64_t num_owners = std::min<int64_t>(kNeighbours, cursors_.size() - first_owner);
    int64_t done = 0;
    for (int64_t i = 0; i < num_owners; i++) done += drain_share(first_owner + (thread + i) % num_owners, phase);
    if (num_neighbourhoods > 1) visited.drained_phase.store(phase.number, std::memory_order_relaxed);
    if (done > 0) {
      neighbourhoods_[home].items_done += done;
      progressed_.notify();
    }
  }
}

// Runs what is left of one thread's share, and returns how many items that was.
int64_t Crew::drain_share(int64_t owner, Phase phase) {
  const int64_t first = ceil_div(phase.count * owner, cursors_.size());
  const int64_t size = ceil_div(phase.count * (owner + 1), cursors_.size()) - first;
  if (size == 0) return 0;
  std::atomic<Claimed>& cursor = cursors_[owner].claimed;
  int64_t done = 0;
  for (Claimed seen = cursor.load(std::memory_order_relaxed); seen.phase <= phase.number;) {
    const uint32_t index = seen.phase == phase.number ? seen.count : 0;
    if (index == size) break;
    const Claimed next{.phase = phase.number, .count = index + 1};
    if (!cursor.compare_exchange_weak(seen, next, std::memory_order_relaxed)) continue;
    finish_prologue();
    run(items_, first + index);
    done++;
    seen = next;
  }
  return done;
}

void Crew::finish_prologue() {
  if (prologue_is_done_) return;
  while (parts_claimed_.load(std::memory_order_relaxed) < prologue_.count) {
    const int64_t part = parts_claimed_.fetch_add(1, std::memory_order_relaxed);
    if (part >= prologue_.count) break;
    run(prologue_, part);
    if (++parts_done_ == prologue_.count) {
      prologue_is_done_ = true;
      prologue_finished_.notify();
    }
  }
  prologue_finished_.wait([&] { return prologue_is_done_.load(); });
}

// After a failure what remains only counts as done.
void Crew::run(const Job& job, int64_t index) noexcept {
  if (failed_.load(std::memory_order_relaxed)) return;
  try {
    job.run(index);
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

int64_t Crew::items_done() const {
  int64_t total = 0;
  for (const Neighbourhood& neighbourhood : neighbourhoods_) total += neighbourhood.items_done;
  return total;
}

}  // namespace atom
