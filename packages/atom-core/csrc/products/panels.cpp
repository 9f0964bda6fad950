// Microkernels for many tokens, which are bound by arithmetic.
//
// A chunk of each row is copied to L1, as float32 or as pairs of bfloat16. An OuterTile then broadcasts each weight
// against a panel's vectors of tokens, so a weight is decoded once for all of them. The sums are [row][token], and are
// transposed at the end.
#include "products/microkernels.h"

namespace atom {
namespace {

constexpr int64_t kChunk = 256;                 // words of a row at a time: a panel of them fits L1
constexpr int64_t kChunkStride = kChunk + 16;   // keeps a tile's rows out of each other's cache sets
constexpr int64_t kResidentBytes = 192 * 1024;  // activations that stay in L2 while the weights pass
constexpr int64_t kWordsBetweenPrefetches = 32;

// Weights to ask for while a tile computes: `num_rows` rows, each `step` bytes further for every burst of words.
struct Prefetch {
  const char* start;
  int64_t num_rows, row_bytes, step;
};

template <int vectors, bool in_bf16>
__attribute__((noinline)) void add_tile(const float* weights, const float* panel, int64_t depth, bool is_first,
                                        float* sums, Prefetch ahead) {
  OuterTile<kOuterRows, vectors> tile;
  if (is_first) tile.clear();
  else tile.load_from(sums, kPanel);
  auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    const Scalars a{.data = weights + k, .row_stride = kChunkStride};
    const Vectors b{.data = panel + k * kPanel, .stride = kPanel};
    if constexpr (in_bf16) tile.add_bf16(a, b, count);
    else tile.add(a, b, count);
  };
  int64_t k = 0;
  for (int64_t offset = 0; k + kWordsBetweenPrefetches <= depth; offset += ahead.step) {
    for (int64_t r = 0; r < ahead.num_rows; r++)
      for (int64_t line = 0; line < ahead.step; line += kCacheLine)
        prefetch_to_l2(ahead.start, r * ahead.row_bytes + offset + line);
    add(k, kWordsBetweenPrefetches);
    k += kWordsBetweenPrefetches;
  }
  add(k, depth - k);
  tile.store_to(sums, kPanel);
}

template <bool in_bf16>
void multiply_block(const Product& product) {
  constexpr int64_t kColumnsPerWord = in_bf16 ? 2 : 1;
  const Matrix& matrix = product.matrix;
  const Activations& x = product.x;
  const int64_t num_words = matrix.columns / kColumnsPerWord;
  const int64_t padded_rows = round_up(round_up(product.num_rows, kOuterRows), kLanes);
  // Activations that fit L2 can be read again for every tile of rows, and the weights then pass in order.
  // Larger ones are read once for the whole block.
  const int64_t rows_per_sweep = x.bytes() <= kResidentBytes ? kOuterRows : padded_rows;
  Scratch scratch;
  float* weights = scratch.floats(rows_per_sweep * kChunkStride);
  float* sums = scratch.floats(round_up(x.num_tokens(), kPanel) * padded_rows);  // [panel][padded_rows][kPanel]

  for (int64_t top = 0; top < product.num_rows; top += rows_per_sweep) {
    const int64_t first_row = product.first_row + top;
    const int64_t num_rows = std::min(rows_per_sweep, product.num_rows - top);
    for (int64_t k = 0; k < num_words; k += kChunk) {
      const int64_t depth = std::min(kChunk, num_words - k);
      for (int64_t r = 0; r < num_rows; r++) {
        float* to = weights + r * kChunkStride;
        if constexpr (in_bf16) widen(reinterpret_cast<const f32*>(matrix.at(first_row + r)) + k, depth, to);
        else matrix.dequantize_row(first_row + r, k, depth, to);
      }

      const char* next_chunk =
          k + depth < num_words ? matrix.at(first_row, (k + depth) * kColumnsPerWord) : matrix.at(first_row + num_rows);
      for (int64_t token = 0; token < x.num_tokens(); token += kPanel) {
        const auto add = x.num_tokens() - token > kLanes ? add_tile<2, in_bf16> : add_tile<1, in_bf16>;
        for (int64_t r = 0; r < num_rows; r += kOuterRows) {
          const Prefetch ahead{.start = next_chunk + r * matrix.row_bytes(),
                               .num_rows = token == 0 ? kOuterRows : 0,
                               .row_bytes = matrix.row_bytes(),
                               .step = matrix.bytes_of(kWordsBetweenPrefetches * kColumnsPerWord)};
          float* tile_sums = sums + token * padded_rows + (top + r) * kPanel;
          add(weights + r * kChunkStride, x.panel(token, k), depth, /*is_first=*/k == 0, tile_sums, ahead);
        }
      }
    }
  }
  for (int64_t token = 0; token < x.num_tokens(); token += kPanel)
    transpose(sums + token * padded_rows, kPanel, product.num_rows, std::min(kPanel, x.num_tokens() - token),
              product.out.row(token), product.out.stride());
}

}  // namespace

void multiply_panels(const Product& product) { multiply_block<false>(product); }
void multiply_bf16_panels(const Product& product) { multiply_block<kHasBf16Dot>(product); }

}  // namespace atom
