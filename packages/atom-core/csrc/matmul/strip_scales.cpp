#include "matmul/strip_scales.h"

namespace atom {

void widen_offsets(const Strips& strips, int64_t first_strip, int64_t num_strips, SpanVectors to) {
  const StripField scales = strips.scales();
  const StripField mins = strips.mins();
  const StripField zeros = strips.zeros();
  const StripField super_scales = strips.super_scales();
  const StripField super_mins = strips.super_mins();
  const int64_t num_blocks = strips.num_blocks();
  const int64_t blocks_per_super = super_scales ? ceil_div(super_scales.columns, scales.columns) : num_blocks;
  const Vec centre = splat(strips.centre());
  with_loader(scales.dtype, [&](auto load_values) {
    for (int64_t strip = first_strip; strip < first_strip + num_strips; strip++, to.data += kLanes)
      for (int64_t block = 0, super = 0; block < num_blocks; super++) {
        const Vec scale_factors = super_factors(super_scales, strip, super);
        const Vec min_factors = super_factors(super_mins, strip, super);
        for (const int64_t end = std::min(num_blocks, block + blocks_per_super); block < end; block++) {
          const Vec steps = zeros ? centre - to_floats(signed_bytes(zeros.at(strip, block))) : centre;
          Vec offsets = load_values(scales.at(strip, block)) * scale_factors * steps;
          if (mins) offsets -= load_values(mins.at(strip, block)) * min_factors;
          store(to.data + block * to.stride, offsets);
        }
      }
  });
}

}  // namespace atom
