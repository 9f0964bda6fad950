// What carries out the phases of a step: a Crew of threads, or a Tracer that times them on one.
#pragma once

#include <cstdint>

namespace atom {

// A loop, with the type of its body erased.
struct Job {
  int64_t count = 0;
  const void* body = nullptr;
  void (*call)(const void* body, int64_t index) = nullptr;

  template <class Body>
  static Job of(int64_t count, const Body& body) {
    return {count, &body, [](const void* erased, int64_t index) { (*static_cast<const Body*>(erased))(index); }};
  }

  void run(int64_t index) const { call(body, index); }
};

class Executor {
 public:
  // Runs every part of the prologue, and then every item. Rethrows the first failure.
  virtual void run_phase(Job prologue, Job items) = 0;

 protected:
  ~Executor() = default;
};

}  // namespace atom
