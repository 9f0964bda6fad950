// What a tile of the integer products is given.
#pragma once

#include "products/rounding.h"

namespace atom {

constexpr int64_t kChunkGroups = 16;  // at most, so that a chunk fits L1

// A row of rounded activations, and where its results are added. A token that was rounded twice has two.
struct RoundedInput {
  const RoundedGroup* groups;
  float* out;
};

// Some groups of a few strips.
struct Chunk {
  const char* codes;
  int64_t strip_bytes;
  const float* scales;  // [groups][strips][kLanes]
  int64_t first_group, num_groups;
  int64_t first_output;
};

// For each group that a tile takes, it asks for a little more of each strip of the next chunk: `lines` lines of codes,
// and `scale_bytes` of scales. Asked for all at once, they would stall the core.
struct ChunkPrefetch {
  const char *codes, *scales;
  int64_t strip_bytes, lines, scale_bytes;

  ATOM_INLINE void issue(int64_t num_strips) {
    for (int64_t line = 0; line < lines; line++, codes += kCacheLine) issue_for_each(codes, num_strips);
    if (scale_bytes) issue_for_each(scales, num_strips);
    scales += scale_bytes;
  }

  ATOM_INLINE void issue_for_each(const char* first, int64_t num_strips) const {
    ATOM_UNROLL for (int64_t s = 0; s < num_strips; s++)
      prefetch_to_l2(first, s * strip_bytes);
  }
};

}  // namespace atom
