// The microkernel for repacked matrices: integer dot products with activations that were rounded to 8 bits.
//
// A lane is a row, so nothing is summed across lanes. The sums of each group are scaled into float32. Zero points are a
// small product of their own, of each block's zero and the sum of its activations.
#include "products/byte_tiles.h"
#include "products/chunk.h"
#include "products/microkernels.h"

namespace atom {
namespace {

int64_t knob(const char* name, int64_t fallback) {
  const char* v = getenv(name);
  return v ? atol(v) : fallback;
}
const int64_t kAhead = knob("K_AHEAD", 1024);
const int64_t kDecodeFrom = knob("K_DEC", 13);
const int64_t kResident = knob("K_RES", 200) * 1024;

// A tile for many tokens, and a wider one for the few that memory bounds.
constexpr int kTileInputs = kRegisters == 32 ? 6 : 4;
constexpr int kTileStrips = 2;
constexpr int kWideInputs = kRegisters == 32 ? 3 : 1;
constexpr int kWideStrips = 4;

// Bytes are powers of two, as MX formats store them.
ATOM_INLINE Vec load_scales(DType dtype, const char* from) {
  if (dtype == ATOM_UINT8) return Vec(max((signed_bytes(from) & 0xff) << 23, Ints{} + (1 << 22)));
  Vec scales;
  with_float_type(dtype, [&]<class T>(T) { scales = load(reinterpret_cast<const T*>(from)); });
  return scales;
}

template <class Codes, int inputs, int strips, bool streams>
__attribute__((noinline)) void add_tile(const Chunk& chunk, const RoundedInput* x, ChunkPrefetch ahead) {
  ByteTile<Codes, inputs, strips> tile;
  const RoundedGroup* groups[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    groups[i] = x[i].groups + chunk.first_group;
  const char* codes = chunk.codes;
  const float* scales = chunk.scales;
  const int64_t strip_bytes = chunk.strip_bytes;
  const int64_t num_groups = chunk.num_groups;
  const int64_t distance = kAhead;
  for (int64_t g = 0; g < num_groups; g++, codes += Codes::kGroupBytes, scales += strips * kLanes) {
    if constexpr (streams) {
      ATOM_UNROLL for (int64_t line = 0; line < Codes::kGroupBytes; line += kCacheLine) {
        ATOM_UNROLL for (int s = 0; s < strips; s++)
          prefetch_to_l1(codes, s * strip_bytes + distance + line);
      }
    } else {
      ahead.issue(strips);
    }
    tile.add([&](int i) -> const RoundedGroup& { return groups[i][g]; }, [&](int s) { return codes + s * strip_bytes; },
             scales);
  }
  tile.each([&](int i, int s) {
    float* out = x[i].out + chunk.first_output + s * kLanes;
    store(out, load(out) + tile.totals[i][s]);
  });
}

// The two ways in which many inputs pass a chunk.
struct VectorTiles {
  static constexpr int64_t kInputs = kTileInputs;
  static bool want_bytes(int64_t num_inputs) { return num_inputs >= kDecodeFrom; }

  template <class Reader, int width>
  void add(const Chunk& chunk, std::span<const RoundedInput> inputs, ChunkPrefetch ahead) {
    with_count<kInputs>(inputs.size(),
                        [&](auto count) { add_tile<Reader, count, width, false>(chunk, inputs.data(), ahead); });
  }
};

struct AmxTiles : AmxByteTile {
  static constexpr int64_t kInputs = kAmxRows;
  static bool want_bytes(int64_t) { return true; }

  template <class Reader, int width>
  void add(const Chunk& chunk, std::span<const RoundedInput> inputs, ChunkPrefetch ahead) {
    AmxByteTile::add(chunk, width, inputs, ahead);
  }
};

template <class Codes>
class StripProduct {
 public:
  StripProduct(const Product& product, Scratch& scratch)
      : matrix_(product.matrix),
        strips_(product.matrix),
        first_strip_(product.first_row / kLanes),
        num_strips_(ceil_div(product.num_rows, kLanes)),
        inputs_(list_inputs(product, scratch)) {}

  void run() const {
    if (std::ssize(inputs_) <= kWideInputs) stream<kWideStrips, kWideInputs>();
    else if (std::ssize(inputs_) <= kTileInputs) stream<kTileStrips, kTileInputs>();
    else sweep<std::conditional_t<kHasAmx, AmxTiles, VectorTiles>>();
    if (matrix_.zeros) subtract_zeros();
  }

 private:
  std::span<const RoundedInput> list_inputs(const Product& product, Scratch& scratch) const {
    const int64_t terms = product.x.format() == Format::rounded_twice ? 2 : 1;
    const int64_t count = product.x.num_tokens() * terms;
    RoundedInput* inputs = scratch.take<RoundedInput>(count);
    for (int64_t token = 0; token < product.x.num_tokens(); token++)
      for (int64_t term = 0; term < terms; term++)
        inputs[token * terms + term] = {.groups = product.x.row<RoundedGroup>(token) + term * strips_.num_groups(),
                                        .out = product.out.row(token)};
    return {inputs, size_t(count)};
  }

  // Also widens its scales into `scales`.
  Chunk chunk_at(int64_t strip, int64_t width, int64_t first_group, int64_t num_groups, float* scales) const {
    const DType dtype = matrix_.scales.dtype;
    const int64_t groups_per_block = strips_.groups_per_block();
    const int64_t block_bytes = kLanes * matrix_.scales.item_size;
    const int64_t strip_bytes = strips_.strip_bytes();
    const char* stored = strips_.scales(first_strip_ + strip, first_group / groups_per_block);
    int64_t in_block = first_group % groups_per_block;
    for (int64_t g = 0; g < num_groups; g++) {
      for (int64_t s = 0; s < width; s++)
        store(scales + (g * width + s) * kLanes, load_scales(dtype, stored + s * strip_bytes) * Codes::kGain);
      if (++in_block == groups_per_block) {
        in_block = 0;
        stored += block_bytes;
      }
    }
    return {.codes = strips_.codes(first_strip_ + strip, first_group),
            .strip_bytes = strip_bytes,
            .scales = scales,
            .first_group = first_group,
            .num_groups = num_groups,
            .first_output = strip * kLanes};
  }

  // One tile holds all the inputs, and each strip is read once from end to end.
  template <int width, int max_inputs>
  void stream() const {
    Scratch scratch;
    float* scales = scratch.floats(strips_.num_groups() * width * kLanes);
    with_count<max_inputs>(inputs_.size(), [&](auto inputs) {
      int64_t strip = 0;
      for (; strip + width <= num_strips_; strip += width)
        add_tile<Codes, inputs, width, true>(chunk_at(strip, width, 0, strips_.num_groups(), scales), inputs_.data(),
                                             {});
      for (; strip < num_strips_; strip++)
        add_tile<Codes, inputs, 1, true>(chunk_at(strip, 1, 0, strips_.num_groups(), scales), inputs_.data(), {});
    });
  }

  // A chunk of weights stays in L1 while all the inputs pass.
  template <class Tiles>
  void sweep() const {
    Tiles tiles;
    Scratch scratch;
    float* scales = scratch.floats(kChunkGroups * kTileStrips * kLanes);
    char* decoded = scratch.take<char>(kChunkGroups * kTileStrips * Int8Codes::kGroupBytes);
    const int64_t num_groups = strips_.num_groups();
    for (int64_t group = 0; group < num_groups; group += kChunkGroups)
      for (int64_t strip = 0; strip < num_strips_; strip += kTileStrips) {
        int64_t next_strip = strip + kTileStrips;
        int64_t next_group = group;
        if (next_strip >= num_strips_) {
          next_group = group + kChunkGroups < num_groups ? group + kChunkGroups : 0;
          next_strip = next_group ? 0 : num_strips_;
        }
        prefetch_scales(next_strip, next_group);
        const char* next = strips_.codes(first_strip_ + next_strip, next_group);
        with_count<kTileStrips>(num_strips_ - strip, [&](auto width) {
          const Chunk chunk = chunk_at(strip, width, group, std::min(kChunkGroups, num_groups - group), scales);
          if constexpr (Codes::kGroupBytes < Int8Codes::kGroupBytes)
            if (Tiles::want_bytes(inputs_.size()))
              return pass_inputs<Decoded<Codes>, width>(tiles, decode(chunk, width, decoded), next);
          pass_inputs<Codes, width>(tiles, chunk, next);
        });
      }
  }

  void prefetch_scales(int64_t strip, int64_t first_group) const {
    const int64_t first_block = first_group / strips_.groups_per_block();
    const int64_t bytes = ceil_div(kChunkGroups, strips_.groups_per_block()) * kLanes * matrix_.scales.item_size;
    for (int64_t s = 0; s < kTileStrips; s++)
      for (int64_t line = 0; line < bytes; line += kCacheLine)
        prefetch_to_l2(strips_.scales(first_strip_ + strip + s, first_block), line);
  }

  static Chunk decode(Chunk chunk, int64_t width, char* to) {
    const char* from = std::exchange(chunk.codes, to);
    const int64_t from_stride = std::exchange(chunk.strip_bytes, chunk.num_groups * Int8Codes::kGroupBytes);
    for (int64_t s = 0; s < width; s++)
      for (int64_t g = 0; g < chunk.num_groups; g++) {
        ATOM_UNROLL for (int q = 0; q < kQuadsPerGroup; q++, to += kVectorBytes)
          write(to, Codes::quad(from + s * from_stride + g * Codes::kGroupBytes, q));
      }
    return chunk;
  }

  // The tiles share out the prefetching of the `next` chunk.
  template <class Reader, int width, class Tiles>
  void pass_inputs(Tiles& tiles, const Chunk& chunk, const char* next) const {
    const int64_t num_inputs = inputs_.size();
    const int64_t per_tile = even_part(num_inputs, Tiles::kInputs);
    int64_t lines_left = Codes::kGroupBytes / kCacheLine;
    const int64_t lines_per_tile = ceil_div(lines_left, ceil_div(num_inputs, per_tile));
    for (int64_t first = 0; first < num_inputs; first += per_tile) {
      const ChunkPrefetch ahead{
          .start = next, .strip_bytes = strips_.strip_bytes(), .lines = std::min(lines_per_tile, lines_left)};
      tiles.template add<Reader, width>(chunk, inputs_.subspan(first, std::min(per_tile, num_inputs - first)), ahead);
      next += ahead.lines * chunk.num_groups * kCacheLine;
      lines_left -= ahead.lines;
    }
  }

  void subtract_zeros() const {
    const int64_t num_blocks = strips_.num_blocks();
    const int64_t width = round_up(num_strips_, kWideStrips) * kLanes;
    Scratch scratch;
    float* zeros = scratch.floats(num_blocks * width);  // times minus their scales
    std::fill_n(zeros, num_blocks * width, 0.0f);
    for (int64_t s = 0; s < num_strips_; s++)
      for (int64_t block = 0; block < num_blocks; block++) {
        const Vec scales = load_scales(matrix_.scales.dtype, strips_.scales(first_strip_ + s, block));
        store(zeros + block * width + s * kLanes,
              to_floats(signed_bytes(strips_.zeros(first_strip_ + s, block))) * -scales);
      }
    float* block_sums = scratch.floats(num_blocks);
    for (const RoundedInput& input : inputs_) {
      for (int64_t block = 0, g = 0; block < num_blocks; block++) {
        float sum = 0;
        for (const int64_t end = std::min(g + strips_.groups_per_block(), strips_.num_groups()); g < end; g++)
          sum += input.groups[g].sum;
        block_sums[block] = sum;
      }
      for (int64_t strip = 0; strip < num_strips_; strip += kWideStrips)
        with_count<kWideStrips>(num_strips_ - strip, [&](auto vectors) {
          OuterTile<1, vectors> tile;
          tile.load_from(input.out + strip * kLanes, 0);
          tile.add({.data = block_sums, .row_stride = 0}, {.data = zeros + strip * kLanes, .stride = width},
                   num_blocks);
          tile.store_to(input.out + strip * kLanes, 0);
        });
    }
  }

  const Matrix& matrix_;
  Strips strips_;
  int64_t first_strip_, num_strips_;
  std::span<const RoundedInput> inputs_;
};

}  // namespace

void multiply_strips(const Product& product) {
  if constexpr (kByteDot != ByteDot::none) {
    std::fill_n(product.out.row(0), product.x.num_tokens() * product.out.stride(), 0.0f);
    Scratch scratch;
    if (product.matrix.bits == 8) StripProduct<Int8Codes>(product, scratch).run();
    else if (product.matrix.encoding == ATOM_ENCODING_FP4) StripProduct<Fp4Codes>(product, scratch).run();
    else StripProduct<Int4Codes>(product, scratch).run();
  }
}

}  // namespace atom
