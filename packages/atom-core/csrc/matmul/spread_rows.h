// Which rows of a block make up each DotTile.
#pragma once

#include "matmul/matmul.h"

namespace atom {

// The rows of one tile lie far apart in their block, and the next tile takes the row after each. So each continues a
// long sequential read, which the CPU's own prefetcher follows at full bandwidth. With 12 rows, 4 to a tile:
//
//   tile 0: rows 0 3 6 9     tile 1: rows 1 4 7 10     tile 2: rows 2 5 8 11
template <int rows_per_tile>
class SpreadRows {
 public:
  // Clears the matmul's output, to which the tiles add.
  explicit SpreadRows(const Matmul& matmul) : matmul_(matmul), num_tiles_(ceil_div(matmul.num_rows, rows_per_tile)) {
    std::fill_n(matmul.out.row(0), matmul.x.num_tokens() * matmul.out.stride(), 0.0f);
  }

  int64_t num_tiles() const { return num_tiles_; }

  // In the matrix. A tile that reaches past the block repeats its last row.
  int64_t row(int64_t tile, int r) const {
    return matmul_.first_row + std::min(in_block(tile, r), matmul_.num_rows - 1);
  }

  // From each row of a tile to the one that follows it. After the last tile that is in the next block.
  int64_t bytes_to_next(int64_t tile) const {
    return (tile + 1 < num_tiles_ ? 1 : matmul_.num_rows - tile) * matmul_.matrix.row_bytes();
  }

  ATOM_INLINE void add_to_output(Quad totals, int64_t tile, int64_t token) const {
    float* out = matmul_.out.row(token);
    ATOM_UNROLL for (int r = 0; r < rows_per_tile; r++)
      if (in_block(tile, r) < matmul_.num_rows) out[in_block(tile, r)] += totals[r];
  }

 private:
  int64_t in_block(int64_t tile, int r) const { return tile + r * num_tiles_; }

  const Matmul& matmul_;
  int64_t num_tiles_;
};

}  // namespace atom
