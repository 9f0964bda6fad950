#include "runtime/team.h"

#include "runtime/op.h"
#include "vectors/vec.h"

namespace atom {
namespace {

// A step's weights push everything else out of the caches, and the whole team waits while its leader misses.
void prefetch_first_ops(std::span<AtomObject*> ops) {
  constexpr size_t kOpsAhead = 4;
  constexpr int64_t kUsualBytesOfAnOp = 768;
  for (const AtomObject* op : ops.first(std::min(kOpsAhead, ops.size())))
    for (int64_t offset = 0; offset < kUsualBytesOfAnOp; offset += kCacheLine) prefetch_to_l2(op, offset);
}

}  // namespace

void Team::run_ops(std::span<AtomObject*> ops) {
  for (size_t index = 0; index < ops.size(); index++) {
    prefetch_first_ops(ops.subspan(index));
    const Op* op = ops[index] ? ops[index]->as_op() : nullptr;
    require(op != nullptr, "only ops can be run");
    if (!op->takes_prologue()) finish_deferred();
    op->run(*this);
  }
  finish_deferred();
}

void Team::defer(RowWork work) {
  if (work.num_rows == 0) return;
  if (!deferred_.can_fuse(work)) finish_deferred();
  deferred_.add(std::move(work));
}

void Team::finish_deferred() { run_phase({}); }

void Team::run_phase(Job items) {
  // The others would only wait for a prologue of one part, and then have to learn that it is done.
  if (deferred_.num_parts(size_) == 1) {
    deferred_.run_part(0, 1);
    deferred_.clear();
  }
  if (deferred_.empty() && items.count == 0) return;
  if (ledger_) ledger_->begin_phase();
  const int64_t num_parts = deferred_.num_parts(size_);
  const auto run_part = [&](int64_t part) { deferred_.run_part(part, num_parts); };
  const Job prologue = Job::of(num_parts, run_part);
  // Only threads that hold an item do a prologue, and a phase may have too few.
  if (2 * items.count >= std::min(num_parts, size_)) {
    if (items.count > 0) executor_.run_phase(prologue, items);
  } else {
    executor_.run_phase({}, prologue);
    if (items.count > 0) executor_.run_phase({}, items);
  }
  deferred_.clear();
  if (ledger_) ledger_->end_phase(items.count > 0);
}

}  // namespace atom
