// How threads share out the items of a phase. Team is the face that ops see.
//
// The leader announces a phase, and whichever threads are running claim its items. The phase ends when the items are
// done, so nobody waits for a thread that holds none. Each thread owns a share of consecutive items, and then steals:
// first from its neighbourhood, whose cursors are the only ones that it usually reads, and then from the others.
#pragma once

#include <atomic>
#include <exception>
#include <vector>

#include "runtime/signal.h"
#include "runtime/team.h"

namespace atom {

class Crew {
 public:
  explicit Crew(int64_t num_threads);

  // For the leader, which is thread 0.
  void run_phase(int64_t count, Job job);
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
  void run_item(int64_t item) noexcept;
  int64_t items_done() const;

  std::vector<Cursor> cursors_;
  std::vector<Neighbourhood> neighbourhoods_;

  // Written once a phase. The job is safe to read only with an item in hand, which keeps its phase from ending.
  alignas(kCacheLine) std::atomic<Phase> phase_{};
  Job job_{};
  std::atomic<bool> failed_ = false;

  alignas(kCacheLine) int64_t items_announced_ = 0;
  std::exception_ptr failure_;
  Signal announced_;
  Signal progressed_;
};

}  // namespace atom
