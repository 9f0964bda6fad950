// Working memory for kernels, from a stack that each thread keeps between calls.
#pragma once

#include <cstdint>

namespace atom {

// What it hands out is aligned to a cache line, holds leftovers, and lasts until the Scratch goes out of scope.
// An op's own Scratch outlasts its phases, so the whole team may use that one's memory.
class Scratch {
 public:
  // For work that an op defers. This comes from a second stack, so it may outlive what was made before it.
  static constexpr struct PastTheOp {
  } kPastTheOp{};

  Scratch();
  explicit Scratch(PastTheOp);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // A cache line is whole vectors, so a row of floats always has room for its padding.
  float* floats(int64_t count) { return take<float>(count); }

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(bytes(count * sizeof(T)));
  }

 private:
  struct Stack;
  explicit Scratch(Stack& stack);
  void* bytes(int64_t count);

  Stack& stack_;
  int64_t used_before_;
};

}  // namespace atom
