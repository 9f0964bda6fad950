// The microkernel for repacked matrices: integer dot products with activations that were rounded to 8 bits.
//
// A lane is a row, so nothing is summed across lanes. The sums of each group are scaled into float32. Zero points and
// mins are a small matmul of their own, of each block's offset and the sum of its activations.
#include <span>

#include "matmul/byte_tiles.h"
#include "matmul/microkernels.h"
#include "matmul/strip_scales.h"

namespace atom {
namespace {

constexpr int64_t kResidentBytes = 192 * 1024;  // activations that stay in L2 while the weights pass
constexpr int kOffsetStrips = 8;                // that take their offsets together
constexpr int64_t kChunkGroups = 16;            // at most, so that a chunk fits L1

// A row of rounded activations, and where its results are added. A token that was rounded twice has two.
struct RoundedInput {
  const RoundedGroup* groups;
  float* out;
};

// Some groups of a few strips.
struct Chunk {
  const char* codes;
  int64_t strip_bytes;
  const float* scales;  // [spans][strips][kLanes]
  float gain;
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

template <class Codes, int spans, int inputs, int strips>
__attribute__((noinline)) void add_tile(const Chunk& chunk, const RoundedInput* x, ChunkPrefetch ahead) {
  ByteTile<Codes, spans, inputs, strips> tile;
  const RoundedGroup* groups[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    groups[i] = x[i].groups + chunk.first_group;
  const char* codes = chunk.codes;
  const float* scales = chunk.scales;
  const int64_t strip_bytes = chunk.strip_bytes;
  const int64_t num_groups = chunk.num_groups;
  for (int64_t g = 0; g < num_groups; g++, codes += Codes::kBits * kVectorBytes, scales += spans * strips * kLanes) {
    ahead.issue(strips);
    tile.add([&](int i) -> const RoundedGroup& { return groups[i][g]; }, [&](int s) { return codes + s * strip_bytes; },
             scales);
  }
  tile.each([&](int i, int s) {
    float* out = x[i].out + chunk.first_output + s * kLanes;
    store(out, load(out) + tile.totals[i][s] * chunk.gain);
  });
}

// The tiles in which inputs pass a chunk. From kDecodeFrom inputs on, codes are first made into bytes.
template <int inputs, int strips, int decode_from = 0>
struct VectorTiles {
  static constexpr int kInputs = inputs;
  static constexpr int kStrips = strips;
  static constexpr int kDecodeFrom = decode_from;
};

// Where memory is the bound, more strips at once keep more reads in flight.
using WideTiles = VectorTiles<kRegisters == 32 ? 3 : 1, 4>;
using TallTiles = VectorTiles<kRegisters == 32 ? 6 : 4, 2, /*decode_from=*/kRegisters + 1>;

template <class Codes, int spans>
class StripMatmul {
  static constexpr int64_t kGroupBytes = Codes::kBits * kVectorBytes;
  static constexpr int64_t kSpan = kGroup / spans;

 public:
  StripMatmul(const Matmul& matmul, Scratch& scratch)
      : matrix_(matmul.matrix),
        strips_(matmul.matrix),
        upcoming_(matmul.upcoming),
        first_strip_(matmul.first_row / kLanes),
        num_strips_(ceil_div(matmul.num_rows, kLanes)),
        inputs_(list_inputs(matmul, scratch)),
        inputs_are_resident_(matmul.x.bytes() <= kResidentBytes) {}

  void run() const {
    if (std::ssize(inputs_) <= WideTiles::kInputs) sweep<WideTiles>();
    else sweep<TallTiles>();
    if (!matrix_.is_symmetric()) add_offsets();
  }

 private:
  std::span<const RoundedInput> list_inputs(const Matmul& matmul, Scratch& scratch) const {
    const int64_t terms = matmul.x.format() == Format::rounded_twice ? 2 : 1;
    const int64_t count = matmul.x.num_tokens() * terms;
    RoundedInput* inputs = scratch.take<RoundedInput>(count);
    for (int64_t token = 0; token < matmul.x.num_tokens(); token++)
      for (int64_t term = 0; term < terms; term++)
        inputs[token * terms + term] = {.groups = matmul.x.row<RoundedGroup>(token) + term * strips_.num_groups(),
                                        .out = matmul.out.row(token)};
    return {inputs, size_t(count)};
  }

  // Where a chunk starts.
  struct Place {
    int64_t strip, group;
  };

  // Also widens its scales into `scales`.
  template <int width>
  ATOM_INLINE Chunk chunk_at(Place place, float* scales) const {
    const auto [strip, first_group] = place;
    const int64_t num_groups = std::min(kChunkGroups, strips_.num_groups() - first_group);
    // The last group may end before its second span, and the blocks with it.
    const int64_t num_spans = std::min(spans * num_groups, ceil_div(matrix_.columns, kSpan) - spans * first_group);
    if (num_spans < spans * num_groups) std::fill_n(scales + num_spans * width * kLanes, width * kLanes, 0.0f);
    widen_scales<width>(strips_, first_strip_ + strip,
                        {.first = spans * first_group, .count = num_spans, .columns = kSpan},
                        {.data = scales, .stride = width * kLanes});
    return {.codes = strips_.codes(first_strip_ + strip, first_group),
            .strip_bytes = strips_.strip_bytes(),
            .scales = scales,
            .gain = Codes::kGain,
            .first_group = first_group,
            .num_groups = num_groups,
            .first_output = strip * kLanes};
  }

  // A chunk of weights stays in L1 while all the inputs pass.
  template <class Tiles>
  void sweep() const {
    Scratch scratch;
    float* scales = scratch.floats(kChunkGroups * spans * Tiles::kStrips * kLanes);
    char* decoded = scratch.take<char>(kChunkGroups * Tiles::kStrips * kQuadsPerGroup * kVectorBytes);
    for (Place place{}, next; place.strip < num_strips_; place = next) {
      next = after(place, Tiles::kStrips);
      const ChunkPrefetch ahead = prefetch_of(next, Tiles::kStrips);
      with_count<Tiles::kStrips>(num_strips_ - place.strip, [&](auto width) {
        const Chunk chunk = chunk_at<width>(place, scales);
        if constexpr (Tiles::kDecodeFrom > 0 && Codes::kBits < 8)
          if (std::ssize(inputs_) >= Tiles::kDecodeFrom)
            return pass_inputs<Tiles, ByteCodes<typename Codes::Sums>, width>(decode(chunk, width, decoded), ahead);
        pass_inputs<Tiles, Codes, width>(chunk, ahead);
      });
    }
  }

  // Inputs that stay in L2 can be read again for each strip, and the weights then pass in order. Larger ones are read
  // once for the whole block.
  Place after(Place place, int64_t width) const {
    const Place right{.strip = place.strip, .group = place.group + kChunkGroups};
    const Place below{.strip = place.strip + width, .group = place.group};
    if (!inputs_are_resident_ && below.strip < num_strips_) return below;
    if (right.group >= strips_.num_groups()) return {.strip = std::min(below.strip, num_strips_), .group = 0};
    return inputs_are_resident_ ? right : Place{.strip = 0, .group = right.group};
  }

  // The few scales of super-blocks are asked for at once.
  static ChunkPrefetch prefetch_of(const Strips& strips, Place place, int64_t width) {
    const int64_t column = place.group * kGroup;
    if (const StripField supers = strips.super_scales())
      for (int64_t s = 0; s < width; s++) prefetch_to_l2(supers.at(place.strip + s, column / supers.columns));
    const StripField scales = strips.scales();
    return {.codes = strips.codes(place.strip, place.group),
            .scales = scales.at(place.strip, column / scales.columns),
            .strip_bytes = strips.strip_bytes(),
            .lines = 0,
            .scale_bytes = ceil_div(scales.block_bytes * kGroup, scales.columns)};
  }

  ChunkPrefetch prefetch_of(Place next, int64_t width) const {
    if (next.strip == num_strips_ && upcoming_.matrix && upcoming_.matrix->packed)
      return prefetch_of(Strips(*upcoming_.matrix), {.strip = upcoming_.first_row / kLanes, .group = 0}, width);
    return prefetch_of(strips_, {.strip = first_strip_ + next.strip, .group = next.group}, width);
  }

  static Chunk decode(Chunk chunk, int64_t width, char* to) {
    const char* from = std::exchange(chunk.codes, to);
    const int64_t from_stride = std::exchange(chunk.strip_bytes, chunk.num_groups * kQuadsPerGroup * kVectorBytes);
    for (int64_t s = 0; s < width; s++)
      for (int64_t g = 0; g < chunk.num_groups; g++) {
        ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++, to += kVectorBytes)
          write(to, Codes::quad(from + s * from_stride + g * kGroupBytes, q));
      }
    return chunk;
  }

  // The tiles share out the prefetching of the next chunk.
  template <class Tiles, class Reader, int width>
  void pass_inputs(const Chunk& chunk, ChunkPrefetch ahead) const {
    const int64_t num_inputs = inputs_.size();
    const int64_t per_tile = even_part(num_inputs, Tiles::kInputs);
    int64_t lines_left = ceil_div(kGroupBytes, kCacheLine);
    const int64_t lines_per_tile = ceil_div(lines_left, ceil_div(num_inputs, per_tile));
    for (int64_t first = 0; first < num_inputs; first += per_tile) {
      ahead.lines = std::min(lines_per_tile, lines_left);
      with_count<Tiles::kInputs>(std::min(per_tile, num_inputs - first), [&](auto count) {
        add_tile<Reader, spans, count, width>(chunk, &inputs_[first], ahead);
      });
      ahead.scale_bytes = 0;
      ahead.codes += ahead.lines * chunk.num_groups * kCacheLine;
      lines_left -= ahead.lines;
    }
  }

  void add_offsets() const {
    const int64_t num_blocks = strips_.num_blocks();
    const int64_t groups_per_block = ceil_div(matrix_.columns_per_scale, kGroup);
    const int64_t width = num_strips_ * kLanes;
    Scratch scratch;
    float* offsets = scratch.floats(num_blocks * width);
    float* sums = scratch.floats(num_blocks);
    widen_offsets(strips_, first_strip_, num_strips_, {.data = offsets, .stride = width});
    for (const RoundedInput& input : inputs_) {
      Scalars block_sums{.data = &input.groups->sum, .row_stride = 0, .step = sizeof(RoundedGroup) / sizeof(float)};
      if (groups_per_block > 1) {
        sum_blocks(input.groups, groups_per_block, sums);
        block_sums = {.data = sums, .row_stride = 0};
      }
      for (int64_t strip = 0; strip < num_strips_; strip += kOffsetStrips)
        with_count<kOffsetStrips>(num_strips_ - strip, [&](auto vectors) {
          OuterTile<1, vectors> tile;
          tile.load_from(input.out + strip * kLanes, 0);
          tile.add(block_sums, {.data = offsets + strip * kLanes, .stride = width}, num_blocks);
          tile.store_to(input.out + strip * kLanes, 0);
        });
    }
  }

  void sum_blocks(const RoundedGroup* groups, int64_t groups_per_block, float* sums) const {
    for (int64_t g = 0; g < strips_.num_groups();) {
      float sum = 0;
      for (const int64_t end = std::min(g + groups_per_block, strips_.num_groups()); g < end; g++) sum += groups[g].sum;
      *sums++ = sum;
    }
  }

  const Matrix& matrix_;
  Strips strips_;
  Upcoming upcoming_;
  int64_t first_strip_, num_strips_;
  std::span<const RoundedInput> inputs_;
  bool inputs_are_resident_;
};

}  // namespace

void multiply_strips(const Matmul& matmul) {
  if constexpr (kByteDot != ByteDot::none) {
    std::fill_n(matmul.out.row(0), matmul.x.num_tokens() * matmul.out.stride(), 0.0f);
    Scratch scratch;
    with_repacked_encoding(matmul.matrix.encoding_row, [&]<int row>(std::integral_constant<int, row>) {
      using Codes = decltype(codes_of<row>());
      constexpr ScaledBy kScaledBy = kEncodings[row].scaled_by;
      if constexpr (kScaledBy == ScaledBy::groups) StripMatmul<Codes, 1>(matmul, scratch).run();
      else if constexpr (kScaledBy == ScaledBy::half_groups) StripMatmul<Codes, 2>(matmul, scratch).run();
      else if (Strips::has_half_groups(matmul.matrix)) StripMatmul<Codes, 2>(matmul, scratch).run();
      else StripMatmul<Codes, 1>(matmul, scratch).run();
    });
  }
}

}  // namespace atom
