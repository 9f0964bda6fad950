#include "matmul/blocks.h"

namespace atom {
namespace {

constexpr int64_t kMaxItemsPerThread = 16;
constexpr int64_t kMinTokensPerBlock = 4 * kPanel;  // each block reads its weights again
constexpr int64_t kCostOfReadingARow = 4;           // against multiplying it by one token

int64_t cost_of_row(int64_t num_tokens) { return num_tokens + kCostOfReadingARow; }

}  // namespace

Blocks::Blocks(std::span<const Extent> matmuls, int64_t num_threads) {
  int64_t total_cost = 0;
  for (const Extent& matmul : matmuls) total_cost += matmul.num_rows * cost_of_row(matmul.num_tokens);
  // The last item of a phase keeps all other threads waiting, which matters more the more there are.
  const int64_t items_per_thread = std::min(kMaxItemsPerThread, 2 * num_threads);
  const int64_t fair_cost = 1 + total_cost / (items_per_thread * num_threads);

  grids_.reserve(matmuls.size());
  for (const auto& [num_rows, num_tokens, block_rows] : matmuls) {
    const int64_t slices_wanted = ceil_div(block_rows.best * cost_of_row(num_tokens), fair_cost);
    const int64_t num_slices = std::min(slices_wanted, std::max<int64_t>(1, num_tokens / kMinTokensPerBlock));
    const int64_t tokens_per_block = std::min(num_tokens, round_up(ceil_div(num_tokens, num_slices), kPanel));
    const int64_t fair_rows = std::max<int64_t>(1, fair_cost / cost_of_row(tokens_per_block));
    const int64_t rows_per_block = std::min(block_rows.best, round_up(fair_rows, block_rows.unit));
    grids_.push_back({.first_item = count_,
                      .num_rows = num_rows,
                      .num_tokens = num_tokens,
                      .rows_per_block = rows_per_block,
                      .tokens_per_block = tokens_per_block});
    count_ += ceil_div(num_rows, rows_per_block) * ceil_div(num_tokens, tokens_per_block);
  }
}

Block Blocks::operator[](int64_t item) const {
  const auto grid = std::prev(std::ranges::upper_bound(grids_, item, {}, &Grid::first_item));
  const int64_t blocks_down = ceil_div(grid->num_rows, grid->rows_per_block);
  const int64_t first_row = (item - grid->first_item) % blocks_down * grid->rows_per_block;
  const int64_t first_token = (item - grid->first_item) / blocks_down * grid->tokens_per_block;
  return {.matmul = grid - grids_.begin(),
          .first_row = first_row,
          .num_rows = std::min(grid->rows_per_block, grid->num_rows - first_row),
          .first_token = first_token,
          .num_tokens = std::min(grid->tokens_per_block, grid->num_tokens - first_token)};
}

}  // namespace atom
