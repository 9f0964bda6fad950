// Widens the scales, mins and zeros of a few strips into float32.
#pragma once

#include "matmul/strips.h"

namespace atom {

// Consecutive ranges of columns, none of which reaches across two blocks.
struct Spans {
  int64_t first, count;
  int64_t columns;  // of each
};

// A vector for each of some strips, side by side, and a row of those for each span.
struct SpanVectors {
  float* data;
  int64_t stride;
};

// Calls `body` with a function that loads a vector. Unsigned bytes are powers of two, as MX formats store them.
template <class Body>
ATOM_INLINE void with_loader(DType dtype, Body&& body) {
  if (dtype == ATOM_UINT8)
    return body([](const char* from) { return Vec(max((signed_bytes(from) & 0xff) << 23, Ints{} + (1 << 22))); });
  if (dtype == ATOM_INT8) return body([](const char* from) { return to_floats(signed_bytes(from)); });
  with_float_type(dtype,
                  [&]<class T>(T) { body([](const char* from) { return load(reinterpret_cast<const T*>(from)); }); });
}

// The factors of one super-block, or ones if there are none.
ATOM_INLINE Vec super_factors(const StripField& supers, int64_t strip, int64_t index) {
  Vec factors = splat(1.0f);
  if (supers) with_loader(supers.dtype, [&](auto load_values) { factors = load_values(supers.at(strip, index)); });
  return factors;
}

// Fills `to` with `change(s, values)`, of the field's values for each span and each strip `s`.
template <int width, class Change>
ATOM_INLINE void widen_field(const StripField field, int64_t strip, const Spans spans, SpanVectors to,
                             Change&& change) {
  const int64_t spans_per_block = ceil_div(field.columns, spans.columns);
  const int64_t block = spans_per_block == 1 ? spans.first : spans.first / spans_per_block;
  const char* stored = field.at(strip, block);
  int64_t left_in_block = (block + 1) * spans_per_block - spans.first;
  with_loader(field.dtype, [&](auto load_values) {
    for (int64_t span = 0; span < spans.count; span++, to.data += to.stride) {
      ATOM_UNROLL for (int s = 0; s < width; s++)
        store(to.data + s * kLanes, change(s, load_values(stored + s * field.strip_bytes)));
      if (--left_in_block == 0) {
        left_in_block = spans_per_block;
        stored += field.block_bytes;
      }
    }
  });
}

// The scales of the blocks, times those of their super-blocks if there are any.
template <int width>
void widen_scales(const Strips& strips, int64_t strip, Spans spans, SpanVectors to) {
  const StripField supers = strips.super_scales();
  if (!supers) return widen_field<width>(strips.scales(), strip, spans, to, [](int, Vec values) { return values; });
  const int64_t spans_per_super = ceil_div(supers.columns, spans.columns);
  const int64_t end = spans.first + spans.count;
  for (int64_t super = spans.first / spans_per_super; spans.first < end; super++) {
    Vec factors[width];
    ATOM_UNROLL for (int s = 0; s < width; s++)
      factors[s] = super_factors(supers, strip + s, super);
    spans.count = std::min(end, (super + 1) * spans_per_super) - spans.first;
    widen_field<width>(strips.scales(), strip, spans, to, [&](int s, Vec values) { return values * factors[s]; });
    spans.first += spans.count;
    to.data += spans.count * to.stride;
  }
}

// The weight that the middle code stands for, in each block.
void widen_offsets(const Strips& strips, int64_t first_strip, int64_t num_strips, SpanVectors to);

}  // namespace atom
