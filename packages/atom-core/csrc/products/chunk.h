// What a tile of the integer products is given.
#pragma once

#include <span>

#include "products/rounding.h"
#include "vectors/amx.h"

namespace atom {

constexpr int64_t kChunkGroups = 16;  // at most, where many tokens pass a chunk: it then fits L1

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

// For each group that a tile takes, it asks for `lines` more lines of each strip of a later chunk.
struct ChunkPrefetch {
  const char* start;
  int64_t strip_bytes, lines;

  ATOM_INLINE void issue(int64_t num_strips) {
    for (int64_t line = 0; line < lines; line++, start += kCacheLine) {
      ATOM_UNROLL for (int64_t s = 0; s < num_strips; s++)
        prefetch_to_l2(start, s * strip_bytes);
    }
  }
};

// Multiplies chunks of bytes by up to kAmxRows inputs on AMX.
class AmxByteTile {
 public:
  void add(const Chunk& chunk, int64_t num_strips, std::span<const RoundedInput> inputs, ChunkPrefetch ahead);

 private:
  template <int parity>
  void multiply_group(const void* levels, const char* codes, int32_t* sums);

  AmxRegisters amx_{/*a=*/{.row_bytes = kGroup}, /*b=*/{.rows = kQuadsPerGroup}};
};

}  // namespace atom
