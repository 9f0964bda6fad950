// Reading a mapped file past its end raises SIGBUS. Within a guarded mapping the read gives zeros instead, and is
// noted, so that the caller can discard the result and name the file.

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <mutex>

#include "runtime/boundary.h"

// Never freed, because the signal handler may be walking the list.
struct AtomMappingGuard {
  uintptr_t start;
  std::atomic<uintptr_t> end;
  std::atomic<bool> faulted;
  AtomMappingGuard* next;
};

namespace {

std::atomic<AtomMappingGuard*> guards;
struct sigaction previous_action;
const uintptr_t page_size = sysconf(_SC_PAGESIZE);

bool replace_with_zeros(uintptr_t address) {
  for (AtomMappingGuard* guard = guards; guard; guard = guard->next) {
    const uintptr_t end = guard->end;
    if (address < guard->start || address >= end) continue;
    guard->faulted = true;
    const uintptr_t page = address / page_size * page_size;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    return mmap(reinterpret_cast<void*>(page), end - page, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void*) {
  if (info->si_code == BUS_ADRERR && replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr))) return;
  sigaction(number, &previous_action, nullptr);
  raise(number);
}

void install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  struct sigaction replaced;
  sigaction(SIGBUS, &action, &replaced);
  if (replaced.sa_sigaction != on_bus_error) previous_action = replaced;
}

}  // namespace

AtomMappingGuard* atom_guard_mapping(uintptr_t address, size_t bytes) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  install_handler();
  guards = new AtomMappingGuard{.start = address, .end = address + bytes, .faulted = false, .next = guards};
  return guards;
}

void atom_unguard_mapping(AtomMappingGuard* guard) { guard->end = guard->start; }

bool atom_mapping_has_faulted(const AtomMappingGuard* guard) { return guard->faulted; }
