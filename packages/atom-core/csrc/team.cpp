#include "team.h"

#include <omp.h>
#include <sched.h>

#include <vector>

namespace atom {
namespace {

thread_local std::string last_error;
thread_local bool last_error_was_memory;

// Unwinds the threads that were waiting for one that failed.
struct Abandoned {};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

struct Region {
  std::vector<Team::Cursor> cursors;
  float* shared;
  std::exception_ptr error = nullptr;
  std::atomic<bool> failed = false;
  alignas(kCacheLine) std::atomic<int64_t> arrivals = 0;
};

float* Buffer::reserve(int64_t floats) {
  if (floats > capacity_) {
    const int64_t bytes = round_up(floats * sizeof(float), kCacheLine);
    capacity_ = 0;
    data_.reset(static_cast<float*>(std::aligned_alloc(kCacheLine, bytes)));
    if (!data_) throw std::bad_alloc();
    // Padding lanes are computed on and thrown away. Leftover bytes there could be slow subnormals.
    std::memset(data_.get(), 0, bytes);
    capacity_ = floats;
  }
  return data_.get();
}

Team::Team(Region& region, int thread, int threads)
    : region_(region), cursors_(region.cursors.data()), thread_(thread), threads_(threads) {}

float* Team::scratch(int64_t floats) const {
  thread_local Buffer buffer;
  return buffer.reserve(floats);
}

float* Team::shared() const { return region_.shared; }

// OpenMP's own barrier makes a system call each time, and cannot be left when a thread has failed.
void Team::finish_phase() {
  constexpr int kSpinsBeforeYield = 256;
  phase_++;
  cursors_[thread_].taken[phase_ & 1].store(0, std::memory_order_relaxed);
  region_.arrivals.fetch_add(1, std::memory_order_acq_rel);
  for (int64_t spins = 0; region_.arrivals.load(std::memory_order_acquire) < phase_ * threads_; spins++) {
    if (region_.failed.load(std::memory_order_relaxed)) throw Abandoned{};
    if (spins < kSpinsBeforeYield) relax();
    else sched_yield();
  }
}

void remember_error(const std::exception& error) {
  last_error = error.what();
  last_error_was_memory = dynamic_cast<const std::bad_alloc*>(&error);
}

extern "C" const char* atom_error() { return last_error.c_str(); }
extern "C" bool atom_error_is_memory() { return last_error_was_memory; }
extern "C" void atom_release(Object* object) { delete object; }

// OpenMP's workers do not survive a fork, and a child that still counted on them would wait for ever.
extern "C" void atom_stop_threads() { omp_pause_resource_all(omp_pause_soft); }

extern "C" Object* atom_run(Op* const* ops, int64_t count, int64_t threads) {
  return guarded([&] {
    require(count > 0 && threads > 0, "a run needs at least one op and one thread");
    thread_local Buffer shared;
    for (int64_t i = 0; i < count; i++) shared.reserve(ops[i]->shared_floats());
    Region region{std::vector<Team::Cursor>(threads), shared.data()};
#pragma omp parallel num_threads(threads)
    try {
      Team team(region, omp_get_thread_num(), omp_get_num_threads());
      for (int64_t i = 0; i < count; i++) ops[i]->run(team);
    } catch (...) {
      if (!region.failed.exchange(true)) region.error = std::current_exception();
    }
    if (region.error) std::rethrow_exception(region.error);
    return ops[0];
  });
}

}  // namespace atom
