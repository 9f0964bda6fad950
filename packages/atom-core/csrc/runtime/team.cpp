// Runs a list of ops on OpenMP's threads. They are torch's too, so that two pools never fight for the cores.
#include "runtime/team.h"

#include <omp.h>

#include <span>

#include "runtime/crew.h"
#include "runtime/op.h"

namespace atom {
namespace {

std::exception_ptr lead(Crew& crew, int64_t num_threads, std::span<AtomObject*> ops) noexcept {
  std::exception_ptr failure;
  try {
    Team team(crew, num_threads);
    for (AtomObject* op : ops) object_as<Op>(op).run(team);
  } catch (...) {
    failure = std::current_exception();
  }
  crew.dismiss();
  return failure;
}

void run_ops(std::span<AtomObject*> ops, int64_t num_threads) {
  require(num_threads > 0, "ops need at least one thread");
  Crew crew(num_threads);
  std::exception_ptr failure;
#pragma omp parallel num_threads(num_threads)
  if (omp_get_thread_num() == 0) failure = lead(crew, num_threads, ops);
  else crew.help(omp_get_thread_num());
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

void Team::run_phase(int64_t count, Job job) { crew_.run_phase(count, job); }

}  // namespace atom

bool atom_run(AtomObject** ops, int64_t num_ops, int64_t num_threads) {
  return atom::succeeds([&] { atom::run_ops({ops, size_t(num_ops)}, num_threads); });
}

// OpenMP's workers do not survive a fork, and a child that still counted on them would wait for ever.
void atom_stop_threads() { omp_pause_resource_all(omp_pause_soft); }
