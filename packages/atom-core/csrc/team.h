// Ops, and the threads that run a list of them inside one parallel region.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>

#include "tensor.h"

namespace atom {

// Aligned floats that only ever grow. Growing drops the contents.
class Buffer {
 public:
  float* reserve(int64_t floats);
  float* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };
  std::unique_ptr<float, Free> data_;
  int64_t capacity_ = 0;
};

struct Region;

// One thread's handle on the team. Every thread must make the same calls of for_each, in the same order.
class Team {
 public:
  struct alignas(kCacheLine) Cursor {
    std::atomic<int64_t> taken[2];
  };

  Team(Region& region, int thread, int threads);
  int64_t size() const { return threads_; }

  // Runs body(i) for each i below count, and returns once the whole team is done. A thread takes its own
  // contiguous share in order, which keeps its prefetches useful, and then helps the others with theirs.
  template <class Body>
  void for_each(int64_t count, Body&& body) {
    for (int turn = 0; turn < threads_; turn++) {
      const int owner = (thread_ + turn) % threads_;
      const int64_t first = ceil_div(count * owner, threads_), share = ceil_div(count * (owner + 1), threads_) - first;
      std::atomic<int64_t>& taken = cursors_[owner].taken[phase_ & 1];
      while (share > 0 && taken.load(std::memory_order_relaxed) < share)
        if (const int64_t i = taken.fetch_add(1, std::memory_order_relaxed); i < share) body(first + i);
    }
    finish_phase();
  }

  // for_each for items too cheap to be claimed one by one.
  template <class Body>
  void for_each_row(int64_t count, Body&& body) {
    const int64_t batch = std::max<int64_t>(1, count / (8 * threads_));
    for_each(ceil_div(count, batch), [&](int64_t item) {
      for (int64_t i = item * batch; i < std::min(count, (item + 1) * batch); i++) body(i);
    });
  }

  // Memory of this thread alone, valid until the next call.
  float* scratch(int64_t floats) const;

  // Memory that the whole team sees, as much as the op asked for.
  float* shared() const;

 private:
  void finish_phase();

  Region& region_;
  Cursor* cursors_;
  int thread_, threads_;
  int64_t phase_ = 0;
};

// Anything that Python holds a handle to.
struct Object {
  virtual ~Object() = default;
};

// A kernel bound to its arguments. The constructor checks shapes. Values, such as ids, may change between
// runs, so run checks them before it writes anything.
struct Op : Object {
  virtual int64_t shared_floats() const { return 0; }
  virtual void run(Team& team) const = 0;
};

void remember_error(const std::exception& error);

// No exception may cross the C boundary: a failure returns null and leaves its message for atom_error.
template <class Body>
Object* guarded(Body&& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    remember_error(error);
    return nullptr;
  }
}

template <class T, class... Arguments>
Object* create(const Arguments&... arguments) noexcept {
  return guarded([&] { return new T(arguments...); });
}

}  // namespace atom
