// Waiting for a condition that other threads bring about.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "vectors/vec.h"

namespace atom {

// Tells the core that this is a spin, so that it spares its sibling thread.
inline void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Most waits are over within microseconds, so a waiter spins first, and only then sleeps. It never yields, which beside
// a busy process would give away a whole time slice. Returns false when it is time to sleep.
template <class Ready>
bool spin_until(Ready ready) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kSpinTime = std::chrono::microseconds(300);
  constexpr int kSpinsPerClockReading = 64;
  if (ready()) return true;
  const Clock::time_point deadline = Clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kSpinsPerClockReading; i++) {
      if (ready()) return true;
      relax();
    }
  } while (Clock::now() < deadline);
  return false;
}

class alignas(kCacheLine) Signal {
 public:
  // `ready` must read sequentially consistent atomics, which are written before `notify`.
  template <class Ready>
  void wait(Ready ready) {
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    sleepers_++;
    wakeup_.wait(lock, ready);
    sleepers_--;
  }

  void notify() {
    if (sleepers_ == 0) return;
    // Whoever holds the lock is between its last look and its sleep.
    mutex_.lock();
    mutex_.unlock();
    wakeup_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

}  // namespace atom
