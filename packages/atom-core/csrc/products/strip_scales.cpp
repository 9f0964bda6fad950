#include "products/strip_scales.h"

#include "runtime/scratch.h"

namespace atom {

void widen_offsets(const Matrix& matrix, int64_t strip, SpanVectors to) {
  const Strips strips(matrix);
  const Spans blocks{.first = 0, .count = strips.num_blocks(), .columns = matrix.columns_per_scale};
  const float centre = matrix.centre;
  widen_field<1>(strips.scales(), strips.super_scales(), strip, blocks, to);
  if (matrix.zeros) {
    apply_field<1>(strips.zeros(), strip, blocks, to,
                   [&](float* out, Vec zeros) { store(out, load(out) * (centre - zeros)); });
  }
  Scratch scratch;
  float* mins = scratch.floats(blocks.count * kLanes);
  if (matrix.mins) widen_field<1>(strips.mins(), strips.super_mins(), strip, blocks, {.data = mins, .stride = kLanes});
  else std::fill_n(mins, blocks.count * kLanes, 0.0f);
  const float steps = matrix.zeros ? 1 : centre;
  for (int64_t block = 0; block < blocks.count; block++, to.data += to.stride)
    store(to.data, load(to.data) * steps - load(mins + block * kLanes));
}

}  // namespace atom
