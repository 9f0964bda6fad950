// The integer products on AMX. One instruction multiplies a group of 16 inputs, as A, by that group of a strip, which
// is already laid out as B. Each group has scales of its own, so its sums go through memory to the vector units. Those
// lag a few groups behind, and so never wait for a tile.
#include "products/byte_tiles.h"
#include "products/chunk.h"

#if defined(ATOM_AMX)
namespace atom {
namespace {

constexpr int64_t kLag = 3;
constexpr int64_t kInFlight = kLag + 1;

// A tile's rows must be evenly spaced, and an expert's tokens are not.
struct alignas(kCacheLine) SpacedGroup : RoundedGroup {};

}  // namespace

// Consecutive groups take turns with the registers, which the CPU does not rename.
template <int parity>
ATOM_INLINE void AmxByteTile::multiply_group(const void* levels, const char* codes, int32_t* sums) {
  constexpr int c = AmxRegisters::kC + parity;
  constexpr int a = AmxRegisters::kA + parity;
  constexpr int b = AmxRegisters::kB + parity;
  amx_.clear<c>();
  amx_.load<a>(levels, sizeof(SpacedGroup));
  amx_.load<b>(codes, kVectorBytes);
  amx_.add_bytes<c, a, b>();
  amx_.store<c>(sums, kVectorBytes);
}

void AmxByteTile::add(const Chunk& chunk, int64_t num_strips, std::span<const RoundedInput> inputs,
                      ChunkPrefetch ahead) {
  const int64_t num_inputs = inputs.size();
  SpacedGroup x[kChunkGroups][kAmxRows];
  for (int64_t i = 0; i < kAmxRows; i++) {
    const RoundedGroup* groups = inputs[std::min(i, num_inputs - 1)].groups + chunk.first_group;
    for (int64_t g = 0; g < chunk.num_groups; g++) static_cast<RoundedGroup&>(x[g][i]) = groups[g];
  }

  for (int64_t s = 0; s < num_strips; s++) {
    alignas(kCacheLine) int32_t sums[kInFlight][kAmxRows * kLanes];
    Vec totals[kAmxRows] = {};
    for (int64_t g = 0; g < chunk.num_groups + kLag; g++) {
      if (g < chunk.num_groups) {
        if (s == 0) ahead.issue(num_strips);
        const char* codes = chunk.codes + s * chunk.strip_bytes + g * Int8Codes::kGroupBytes;
        if (g % 2) multiply_group<1>(x[g], codes, sums[g % kInFlight]);
        else multiply_group<0>(x[g], codes, sums[g % kInFlight]);
      }
      const int64_t ready = g - kLag;
      if (ready < 0) continue;
      const Vec scales = load(chunk.scales + (ready * num_strips + s) * kLanes);
      ATOM_UNROLL for (int64_t i = 0; i < kAmxRows; i++) {
        const RoundedGroup& group = x[ready][i];
        totals[i] += scaled(read<Ints>(sums[ready % kInFlight] + i * kLanes) + group.start, group) * scales;
      }
    }
    ATOM_UNROLL for (int64_t i = 0; i < kAmxRows; i++) {
      if (i == num_inputs) break;
      float* out = inputs[i].out + chunk.first_output + s * kLanes;
      store(out, load(out) + totals[i]);
    }
  }
}

}  // namespace atom
#endif
