// Cuts the matmuls of a phase into its items. Blocks are as large as their microkernel likes, unless the team would
// then have too few to share evenly.
#pragma once

#include <span>
#include <vector>

#include "matmul/matmul.h"

namespace atom {

// The size of one matmul, and how its rows may be cut.
struct Extent {
  int64_t num_rows, num_tokens;
  BlockRows block_rows;
};

// Some rows of one matmul's matrix, times some of its tokens. Those start at a panel.
struct Block {
  int64_t matmul;
  int64_t first_row, num_rows;
  int64_t first_token, num_tokens;
};

class Blocks {
 public:
  Blocks(std::span<const Extent> matmuls, int64_t num_threads);

  int64_t count() const { return count_; }
  // Consecutive items go down the rows of a matrix.
  Block operator[](int64_t item) const;

 private:
  struct Grid {
    int64_t first_item;
    int64_t num_rows, num_tokens;
    int64_t rows_per_block, tokens_per_block;
  };

  std::vector<Grid> grids_;
  int64_t count_ = 0;
};

}  // namespace atom
