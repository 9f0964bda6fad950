// What joins the two halves of a gated MLP. Activation, in kernels/moe.py, defines it.
#pragma once

#include "runtime/boundary.h"
#include "vectors/math.h"

namespace atom {

ATOM_INLINE Vec soft_capped(Vec x, float cap) { return cap ? cap * tanh(x / cap) : x; }

// Not finite where x is not, which the rectifier alone would hide.
ATOM_INLINE Vec squared_relu(Vec x) { return max(Vec{}, x) * x; }

ATOM_INLINE Vec activated(Vec gate, Vec up, const AtomActivation& activation) {
  if (activation.squared_relu) return squared_relu(up);
  const Vec limit = splat(activation.limit);
  gate = min(limit, gate);
  up = max(-limit, min(limit, up));
  const Vec slope = activation.alpha + activation.cubic * gate * gate;
  const Vec opened = soft_capped(gate, activation.gate_cap) * sigmoid(slope * gate);
  return opened * (soft_capped(up, activation.up_cap) + activation.up_offset);
}

}  // namespace atom
