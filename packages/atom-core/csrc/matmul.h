// Activations times weights that stay as the checkpoint stores them: one row per output.
#pragma once

#include <algorithm>

#include "matrix.h"
#include "tiles.h"

namespace atom {

constexpr int64_t kBlockRows = 48;            // the most weight rows in one call of multiply
constexpr int64_t kBlockTokens = 512;         // and the most tokens
constexpr int64_t kLeastScratch = 12 * 1024;  // floats that multiply can count on

// Activations in float32. A few tokens stay as rows, for dot products with the weights as they stream by.
// More are turned into panels of [columns][kPanel tokens], so that a weight is widened once for all of them.
struct Packed {
  static constexpr int64_t kMostAsRows = kLanes == 4 ? 3 : kLanes == 8 ? 12 : 24;

  Packed(float* data, int64_t tokens, int64_t columns)
      : data(data), tokens(tokens), columns(columns), stride(padded_stride(columns)), as_rows(tokens <= kMostAsRows) {}

  float* data;
  int64_t tokens, columns, stride;
  bool as_rows;
  bool dealt = false;   // rows have the even columns of two vectors first, to meet bfloat16 where it lies
  bool paired = false;  // each float of a panel, and of the matrix, is two bfloat16

  int64_t floats() const { return (as_rows ? tokens : round_up(tokens, kPanel)) * stride; }

  // `first` must start a panel.
  Packed slice(int64_t first, int64_t count) const {
    Packed part = *this;
    part.data += first * stride;
    part.tokens = std::min(count, tokens - first);
    return part;
  }

  // Packing comes in parts that threads can share. `row(token)` gives the address of a token's activations.
  int64_t parts() const { return as_rows ? tokens : ceil_div(tokens, kLanes); }

  template <class Row>
  void pack(int64_t part, DType dtype, Row&& row) const {
    if (as_rows) return pack_row(dtype, row(part), data + part * stride);
    const char* rows[kLanes];
    for (int64_t i = 0; i < kLanes; i++) rows[i] = row(std::min(part * kLanes + i, tokens - 1));
    pack_lanes(part, dtype, rows);
  }

  // Takes `count` columns, from `column` on, out of a tile that multiply wrote.
  void pack_tile(const float* tile, int64_t column, int64_t count) const;

 private:
  void pack_row(DType dtype, const char* row, float* to) const;
  void pack_lanes(int64_t part, DType dtype, const char* const* rows) const;
};

// The rows of one dot-product tile. They lie far apart in their block, and the next tile takes the row after each.
// So every row continues a long sequential stream, which the CPU's own prefetcher follows at full bandwidth.
struct Streams {
  int64_t first, count, span;

  Streams(int64_t first, int64_t count, int64_t streams) : first(first), count(count), span(ceil_div(count, streams)) {}
  int64_t offset(int64_t tile, int64_t r) const { return tile + r * span; }
  int64_t row(int64_t tile, int64_t r) const { return first + std::min(offset(tile, r), count - 1); }

  template <int inputs, int rows>
  ATOM_INLINE void add_totals(const DotTile<inputs, rows>& sums, int64_t tile, float* out) const {
    ATOM_UNROLL for (int i = 0; i < inputs; i++) {
      const Quad totals = sums.totals(i);
      ATOM_UNROLL for (int r = 0; r < rows; r++)
        out[i * kBlockRows + offset(tile, r)] += totals[r];
    }
  }
};

constexpr int64_t tile_floats(int64_t tokens) { return round_up(tokens, kLanes) * kBlockRows; }
int64_t multiply_scratch_floats(int64_t tokens);

// out[token * kBlockRows + r] = x[token] . weight[first + r] + bias[first + r], for r below count.
// `out` needs tile_floats(x.tokens) floats.
void multiply(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out, float* scratch);

// Part of multiply, for a few tokens and integers with a scale for each 32. Returns false for any other case.
bool multiply_grouped_rows(const Matrix& matrix, int64_t first, int64_t count, const Packed& x, float* out,
                           float* scratch);

}  // namespace atom
