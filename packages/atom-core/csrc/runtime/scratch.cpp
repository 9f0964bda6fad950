#include "runtime/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

#include "vectors/vec.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

namespace atom {
namespace {

constexpr int64_t kHugePage = 2 << 20;
// Between allocations. It keeps equal buffers out of each other's cache sets, and lets the sanitizer see an overrun.
constexpr int64_t kGap = kCacheLine;

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};
using Block = std::unique_ptr<char, Free>;

Block allocate(int64_t bytes) {
  const int64_t alignment = bytes >= kHugePage / 2 ? kHugePage : kCacheLine;
  const int64_t size = round_up(bytes, alignment);
  Block block(static_cast<char*>(std::aligned_alloc(alignment, size)));
  if (!block) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(block.get(), size, MADV_HUGEPAGE);
  // Padding lanes are computed on and thrown away. Leftover bytes there could be slow subnormals.
  std::memset(block.get(), 0, size);
  return block;
}

}  // namespace

// Memory in use cannot move. So what does not fit gets a block of its own, and the stack grows once it is empty.
struct Scratch::Stack {
  struct Overflow {
    int64_t offset;
    Block block;
  };

  Block memory;
  int64_t capacity = 0;
  int64_t used = 0;
  int64_t most_used = 0;
  std::vector<Overflow> overflows;

  template <class Purpose>
  static Stack& of_this_thread() {
    thread_local Stack stack;
    return stack;
  }

  void grow() {
    memory.reset();
    capacity = 0;
    // With room to spare, since what an MoE needs changes with its routing.
    const int64_t wanted = round_up(std::exchange(most_used, 0) * 5 / 4, kCacheLine);
    memory = allocate(wanted);
    capacity = wanted;
    ASAN_POISON_MEMORY_REGION(memory.get(), capacity);
  }
};

Scratch::Scratch() : Scratch(Stack::of_this_thread<Scratch>()) {}
Scratch::Scratch(PastTheOp) : Scratch(Stack::of_this_thread<PastTheOp>()) {}

Scratch::Scratch(Stack& stack) : stack_(stack), used_before_(stack.used) {
  if (stack_.used == 0 && stack_.most_used > stack_.capacity) stack_.grow();
}

Scratch::~Scratch() {
  while (!stack_.overflows.empty() && stack_.overflows.back().offset >= used_before_) stack_.overflows.pop_back();
  if (used_before_ < stack_.capacity) {
    ASAN_POISON_MEMORY_REGION(stack_.memory.get() + used_before_,
                              std::min(stack_.used, stack_.capacity) - used_before_);
  }
  stack_.used = used_before_;
}

void* Scratch::bytes(int64_t count) {
  const int64_t size = round_up(count, kCacheLine);
  const int64_t offset = stack_.used;
  const int64_t end = offset + size + kGap;
  char* start;
  if (end <= stack_.capacity) {
    start = stack_.memory.get() + offset;
    ASAN_UNPOISON_MEMORY_REGION(start, size);
  } else {
    stack_.overflows.push_back({offset, allocate(std::max(size, kCacheLine))});
    start = stack_.overflows.back().block.get();
  }
  stack_.used = end;
  stack_.most_used = std::max(stack_.most_used, end);
  return start;
}

}  // namespace atom
