// Runs a step on one thread, divided as for many, and times each piece. The scaling model is computed from that.
#include <chrono>

#include "runtime/team.h"

namespace atom {
namespace {

class Tracer final : public Executor {
 public:
  void run_phase(Job prologue, Job items) override {
    note(ATOM_PIECE_LEADER);
    run(prologue, ATOM_PIECE_PROLOGUE);
    run(items, ATOM_PIECE_ITEM);
  }

  std::vector<AtomTiming> timings;

 private:
  using Clock = std::chrono::steady_clock;

  void run(Job job, AtomPiece piece) {
    for (int64_t index = 0; index < job.count; index++) {
      job.run(index);
      note(piece);
    }
  }

  void note(AtomPiece piece) {
    timings.push_back({.piece = piece, .seconds = std::chrono::duration<double>(Clock::now() - start_).count()});
    start_ = Clock::now();
  }

  Clock::time_point start_ = Clock::now();
};

}  // namespace
}  // namespace atom

bool atom_trace(AtomObject** ops, int64_t num_ops, int64_t num_threads, AtomTrace* trace) {
  thread_local std::vector<AtomTiming> latest;
  return atom::succeeds([&] {
    atom::require(num_threads > 0, "ops need at least one thread");
    atom::Tracer tracer;
    atom::Team(tracer, num_threads).run_ops({ops, size_t(num_ops)});
    latest = std::move(tracer.timings);
    *trace = {.timings = latest.data(), .count = std::ssize(latest)};
  });
}
