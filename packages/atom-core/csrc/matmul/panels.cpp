// Microkernels for many tokens, which are bound by arithmetic.
//
// A chunk of each row is copied to L1, as float32 or as pairs of bfloat16. A tile then broadcasts each weight
// against a panel's vectors of tokens, so a weight is decoded once for all of them. The sums are [row][token], and are
// transposed at the end.
#include "matmul/microkernels.h"
#include "vectors/amx.h"

namespace atom {
namespace {

constexpr int64_t kChunk = 256;                 // words of a row at a time: a panel of them fits L1
constexpr int64_t kChunkStride = kChunk + 16;   // keeps a tile's rows out of each other's cache sets
constexpr int64_t kResidentBytes = 192 * 1024;  // activations that stay in L2 while the weights pass
constexpr int64_t kWordsBetweenPrefetches = 32;

// Memory to ask for while a tile computes: `num_rows` rows, each `step` bytes further for every burst of words.
struct Stream {
  const char* start;
  int64_t num_rows, row_bytes, step;

  ATOM_INLINE void issue() {
    for (int64_t r = 0; r < num_rows; r++)
      for (int64_t line = 0; line < step; line += kCacheLine) prefetch_to_l2(start, r * row_bytes + line);
    start += step;
  }
};

struct Prefetch {
  Stream weights, panel;

  ATOM_INLINE void issue() {
    weights.issue();
    panel.issue();
  }
};

// The tiles that pass one panel each ask for a part of the next, unless all panels stay in L2.
Stream part_of_panel(const float* panel, int64_t tile, int64_t num_tiles, bool is_resident) {
  const int64_t step = round_up(ceil_div(kWordsBetweenPrefetches * kPanel * sizeof(float), num_tiles), kCacheLine);
  return {.start = reinterpret_cast<const char*>(panel) + tile * step * (kChunk / kWordsBetweenPrefetches),
          .num_rows = is_resident ? 0 : 1,
          .row_bytes = 0,
          .step = step};
}

// A tile adds `depth` words of its kRows rows, times `vectors` of a panel's tokens, to their sums.
template <bool in_bf16>
struct VectorTile {
  static constexpr int64_t kRows = kOuterRows;
  static constexpr int64_t kColumnsPerWord = in_bf16 ? 2 : 1;

  template <int vectors>
  __attribute__((noinline)) void add(const float* weights, const float* panel, int64_t depth, bool is_first,
                                     float* sums, Prefetch ahead) {
    OuterTile<kRows, vectors> tile;
    if (is_first) tile.clear();
    else tile.load_from(sums, kPanel);
    auto add_words = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      const Scalars a{.data = weights + k, .row_stride = kChunkStride};
      const Vectors b{.data = panel + k * kPanel, .stride = kPanel};
      if constexpr (in_bf16) tile.add_bf16(a, b, count);
      else tile.add(a, b, count);
    };
    int64_t k = 0;
    for (; k + kWordsBetweenPrefetches <= depth; k += kWordsBetweenPrefetches) {
      ahead.issue();
      add_words(k, kWordsBetweenPrefetches);
    }
    add_words(k, depth - k);
    tile.store_to(sums, kPanel);
  }
};

// A panel is already what AMX wants for B, and rows of weights are A. Both are padded with zeros to whole tiles.
struct AmxTile {
  static constexpr int64_t kRows = 2 * kAmxRows;
  static constexpr int64_t kColumnsPerWord = 2;
  static constexpr int64_t kWords = kAmxRowBytes / sizeof(float);
  static constexpr int64_t kPanelBytes = kPanel * sizeof(float);
  static constexpr int kA = AmxRegisters::kA;
  static constexpr int kB = AmxRegisters::kB;

  template <int vectors>
  void add(const float* weights, const float* panel, int64_t depth, bool is_first, float* sums, Prefetch ahead) {
    // Calls `body` with each tile of C, and which halves of the rows and of the tokens it holds.
    auto each = [](auto body) {
      body.template operator()<0, 0, 0>();
      body.template operator()<1, 1, 0>();
      if constexpr (vectors == 2) {
        body.template operator()<2, 0, 1>();
        body.template operator()<3, 1, 1>();
      }
    };
    auto sums_at = [&](int rows, int tokens) { return sums + rows * kAmxRows * kPanel + tokens * kLanes; };
    each([&]<int c, int rows, int tokens> {
      if (is_first) amx.clear<c>();
      else amx.load<c>(sums_at(rows, tokens), kPanelBytes);
    });
    for (int64_t k = 0; k < depth; k += kWords) {
      if (k % kWordsBetweenPrefetches == 0) ahead.issue();
      each([&]<int c, int rows, int tokens> {
        if (tokens == 0)
          amx.load<kA + rows>(weights + rows * kAmxRows * kChunkStride + k, kChunkStride * sizeof(float));
        if (rows == 0) amx.load<kB + tokens>(panel + k * kPanel + tokens * kLanes, kPanelBytes);
        amx.add_bf16<c, kA + rows, kB + tokens>();
      });
    }
    each([&]<int c, int rows, int tokens> { amx.store<c>(sums_at(rows, tokens), kPanelBytes); });
  }

  AmxRegisters amx;
};

template <class Tile>
void multiply_block(const Matmul& matmul) {
  constexpr int64_t kColumnsPerWord = Tile::kColumnsPerWord;
  Tile tile;
  const Matrix& matrix = matmul.matrix;
  const Activations& x = matmul.x;
  const int64_t num_words = matrix.columns / kColumnsPerWord;
  const int64_t padded_rows = round_up(round_up(matmul.num_rows, Tile::kRows), kLanes);
  // Activations that fit L2 can be read again for every tile of rows, and the weights then pass in order.
  // Larger ones are read once for the whole block.
  const bool is_resident = x.bytes() <= kResidentBytes;
  const int64_t rows_per_sweep = is_resident ? Tile::kRows : padded_rows;
  Scratch scratch;
  float* weights = scratch.floats(rows_per_sweep * kChunkStride);
  float* sums = scratch.floats(round_up(x.num_tokens(), kPanel) * padded_rows);  // [panel][padded_rows][kPanel]

  for (int64_t top = 0; top < matmul.num_rows; top += rows_per_sweep) {
    const int64_t first_row = matmul.first_row + top;
    const int64_t num_rows = std::min(rows_per_sweep, matmul.num_rows - top);
    const int64_t num_tiles = ceil_div(num_rows, Tile::kRows);
    for (int64_t k = 0; k < num_words; k += kChunk) {
      const int64_t depth = std::min(kChunk, num_words - k);
      for (int64_t r = 0; r < num_rows; r++) {
        float* to = weights + r * kChunkStride;
        if constexpr (kColumnsPerWord == 2)
          widen(reinterpret_cast<const f32*>(matrix.at(first_row + r)) + k, depth, to);
        else matrix.dequantize_row(first_row + r, k, depth, to);
      }

      const char* next_chunk =
          k + depth < num_words ? matrix.at(first_row, (k + depth) * kColumnsPerWord) : matrix.at(first_row + num_rows);
      for (int64_t token = 0; token < x.num_tokens(); token += kPanel) {
        const float* next_panel = token + kPanel < x.num_tokens() ? x.panel(token + kPanel, k) : x.panel(0, k + depth);
        for (int64_t r = 0; r < num_rows; r += Tile::kRows) {
          const Prefetch ahead{.weights = {.start = next_chunk + r * matrix.row_bytes(),
                                           .num_rows = token == 0 ? Tile::kRows : 0,
                                           .row_bytes = matrix.row_bytes(),
                                           .step = matrix.bytes_of(kWordsBetweenPrefetches * kColumnsPerWord)},
                               .panel = part_of_panel(next_panel, r / Tile::kRows, num_tiles, is_resident)};
          float* tile_sums = sums + token * padded_rows + (top + r) * kPanel;
          with_count<2>(ceil_div(x.num_tokens() - token, kLanes), [&](auto vectors) {
            tile.template add<vectors>(weights + r * kChunkStride, x.panel(token, k), depth, /*is_first=*/k == 0,
                                       tile_sums, ahead);
          });
        }
      }
    }
  }
  for (int64_t token = 0; token < x.num_tokens(); token += kPanel)
    transpose(sums + token * padded_rows, kPanel, matmul.num_rows, std::min(kPanel, x.num_tokens() - token),
              matmul.out.row(token), matmul.out.stride());
}

}  // namespace

void multiply_panels(const Matmul& matmul) { multiply_block<VectorTile<false>>(matmul); }
void multiply_bf16_panels(const Matmul& matmul) { multiply_block<VectorTile<kHasBf16Dot>>(matmul); }

void multiply_amx_panels(const Matmul& matmul) {
  multiply_block<std::conditional_t<kHasAmx, AmxTile, VectorTile<kHasBf16Dot>>>(matmul);
}

}  // namespace atom
