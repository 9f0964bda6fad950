// Runs a list of ops on OpenMP's threads. They are torch's too, so that two pools never fight for the cores.
#include <omp.h>

#include <optional>
#include <thread>

#include "runtime/crew.h"
#include "runtime/team.h"

// The two halves of `#pragma omp parallel`, in libgomp's stable ABI. Between them the caller may return to Python.
extern "C" void GOMP_parallel_start(void (*body)(void*), void* data, unsigned num_threads);
extern "C" void GOMP_parallel_end();

namespace atom {
namespace {

// A parallel region, whose other threads help the one that opened it. Closing it waits for every one of them, which
// beside a busy process can take a whole time slice.
class Region {
 public:
  explicit Region(int64_t num_threads) : crew_(num_threads) {
#ifdef __SANITIZE_THREAD__
    // ThreadSanitizer cannot see how OpenMP starts and joins its threads.
    for (int64_t thread = 1; thread < num_threads; thread++) helpers_.emplace_back(&Crew::help, &crew_, thread);
#else
    GOMP_parallel_start([](void* crew) { static_cast<Crew*>(crew)->help(omp_get_thread_num()); }, &crew_, num_threads);
#endif
  }

  ~Region() {
    crew_.dismiss();
#ifndef __SANITIZE_THREAD__
    GOMP_parallel_end();
#endif
  }

  void run(std::span<AtomObject*> ops, int64_t team_size, Ledger* ledger) {
    Team(crew_, team_size, ledger).run_ops(ops);
  }

 private:
  Crew crew_;
  std::vector<std::jthread> helpers_;
};

thread_local std::optional<Region> held_region;
thread_local int64_t num_holds = 0;

void run_ops(std::span<AtomObject*> ops, int64_t team_size, int64_t num_threads, Ledger* ledger = nullptr) {
  require(team_size > 0 && num_threads > 0, "ops need at least one thread");
  if (held_region) held_region->run(ops, team_size, ledger);
  else Region(num_threads).run(ops, team_size, ledger);
}

void hold_threads(int64_t num_threads) {
  require(num_threads > 0, "ops need at least one thread");
  if (num_holds == 0) held_region.emplace(num_threads);
  num_holds++;
}

}  // namespace
}  // namespace atom

bool atom_run(AtomObject** ops, int64_t num_ops, int64_t team_size, int64_t num_threads) {
  return atom::succeeds([&] { atom::run_ops({ops, size_t(num_ops)}, team_size, num_threads); });
}

bool atom_profile(AtomObject** ops, int64_t num_ops, int64_t team_size, int64_t num_threads, AtomProfile* profile) {
  thread_local std::vector<AtomLedgerEntry> latest;
  return atom::succeeds([&] {
    atom::Ledger ledger;
    ledger.entries = std::move(latest);  // for its memory
    ledger.entries.clear();
    atom::run_ops({ops, size_t(num_ops)}, team_size, num_threads, &ledger);
    latest = std::move(ledger.entries);
    *profile = {.entries = latest.data(), .count = std::ssize(latest)};
  });
}

bool atom_hold_threads(int64_t num_threads) {
  return atom::succeeds([&] { atom::hold_threads(num_threads); });
}

void atom_release_threads() {
  if (--atom::num_holds == 0) atom::held_region.reset();
}

// OpenMP's workers do not survive a fork, and a child that still counted on them would wait for ever.
void atom_stop_threads() { omp_pause_resource_all(omp_pause_soft); }
