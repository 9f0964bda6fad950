// What joins the two halves of a gated MLP. Activation, in kernels/moe.py, defines it.
#pragma once

#include "runtime/boundary.h"
#include "vectors/math.h"

namespace atom {

ATOM_INLINE Vec activated(Vec gate, Vec up, const AtomActivation& activation) {
  const Vec limit = splat(activation.limit);
  gate = min(limit, gate);
  up = max(-limit, min(limit, up));
  const Vec slope = activation.alpha + activation.cubic * gate * gate;
  return gate * sigmoid(slope * gate) * (up + activation.up_offset);
}

}  // namespace atom
