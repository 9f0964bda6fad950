// Runs a list of ops on OpenMP's threads. They are torch's too, so that two pools never fight for the cores.
#include <omp.h>

#include <thread>

#include "runtime/crew.h"
#include "runtime/team.h"

namespace atom {
namespace {

std::exception_ptr lead(Crew& crew, int64_t team_size, std::span<AtomObject*> ops) noexcept {
  std::exception_ptr failure;
  try {
    Team(crew, team_size).run_ops(ops);
  } catch (...) {
    failure = std::current_exception();
  }
  crew.dismiss();
  return failure;
}

void run_ops(std::span<AtomObject*> ops, int64_t team_size, int64_t num_threads) {
  require(team_size > 0 && num_threads > 0, "ops need at least one thread");
  Crew crew(num_threads);
  std::exception_ptr failure;
#ifdef __SANITIZE_THREAD__
  // ThreadSanitizer cannot see how OpenMP starts and joins its threads.
  std::vector<std::jthread> helpers;
  for (int64_t thread = 1; thread < num_threads; thread++) helpers.emplace_back(&Crew::help, &crew, thread);
  failure = lead(crew, team_size, ops);
#else
#pragma omp parallel num_threads(num_threads)
  if (omp_get_thread_num() == 0) failure = lead(crew, team_size, ops);
  else crew.help(omp_get_thread_num());
#endif
  if (failure) std::rethrow_exception(failure);
}

}  // namespace
}  // namespace atom

bool atom_run(AtomObject** ops, int64_t num_ops, int64_t team_size, int64_t num_threads) {
  return atom::succeeds([&] { atom::run_ops({ops, size_t(num_ops)}, team_size, num_threads); });
}

// OpenMP's workers do not survive a fork, and a child that still counted on them would wait for ever.
void atom_stop_threads() { omp_pause_resource_all(omp_pause_soft); }
