// What every op is, and the headers that it is written with.
#pragma once

#include "runtime/boundary.h"
#include "runtime/scratch.h"
#include "runtime/team.h"
#include "runtime/tensor.h"

namespace atom {

// A kernel bound to its arguments. The constructor checks shapes. Values, such as ids, may change from one replay to
// the next, so `run` checks those before it writes anything. Only the team's leader calls it.
struct Op : AtomObject {
  const Op* as_op() const final { return this; }
  virtual void run(Team& team) const = 0;
  virtual bool takes_prologue() const { return false; }
};

// An op that may start while earlier work is deferred, because it touches its tensors only through the team.
struct FusingOp : Op {
  bool takes_prologue() const final { return true; }
};

}  // namespace atom
