// How threads share out the items of a phase. Team is the face that ops see.
//
// The leader announces a phase, and whichever threads are running claim its items. The phase ends when the items are
// done, so nobody waits for a thread that holds none. Each thread owns a share of consecutive items, and then steals:
// first from its neighbourhood, whose cursors are the only ones that it usually reads, and then from the others.
// The first threads to arrive also do the phase's prologue.
#pragma once

#include <atomic>
#include <exception>
#include <vector>

#include "runtime/executor.h"
#include "runtime/signal.h"

namespace atom {

class Crew final : public Executor {
 public:
  explicit Crew(int64_t num_threads);

  // For the leader, which is thread 0.
  void run_phase(Job prologue, Job items) override;
  void dismiss();

  // For every other thread. Returns once the crew is dismissed.
  void help(int64_t thread);

 private:
  static constexpr int64_t kNeighbours = 8;

  // In one word, so that a thread which comes late cannot take one phase's count for another's.
  struct alignas(8) Phase {
    uint32_t number;
    uint32_t count;
  };
  static constexpr uint32_t kDismissed = UINT32_MAX;

  // How much of a thread's share is claimed. One from an earlier phase means none, so cursors are never reset.
  struct alignas(8) Claimed {
    uint32_t phase;
    uint32_t count;
  };
  struct alignas(kCacheLine) Cursor {
    std::atomic<Claimed> claimed{};
  };

  struct alignas(kCacheLine) Neighbourhood {
    std::atomic<int64_t> items_done = 0;      // by its threads, in all phases
    std::atomic<uint32_t> drained_phase = 0;  // the last in which all its shares were found claimed
  };

  void work(int64_t thread, Phase phase);
  int64_t drain_share(int64_t owner, Phase phase);
  void finish_prologue();
  void run(const Job& job, int64_t index) noexcept;
  int64_t items_done() const;

  std::vector<Cursor> cursors_;
  std::vector<Neighbourhood> neighbourhoods_;

  // Written once a phase. The jobs are safe to read only with an item in hand, which keeps its phase from ending.
  alignas(kCacheLine) std::atomic<Phase> phase_{};
  Job prologue_, items_;
  std::atomic<bool> failed_ = false;

  // Threads wait on a flag that is written once, and not on the counters.
  alignas(kCacheLine) std::atomic<int64_t> parts_claimed_ = 0;
  std::atomic<int64_t> parts_done_ = 0;
  alignas(kCacheLine) std::atomic<bool> prologue_is_done_ = true;
  Signal prologue_finished_;

  alignas(kCacheLine) int64_t items_announced_ = 0;
  std::exception_ptr failure_;
  Signal announced_;
  Signal progressed_;
};

}  // namespace atom
