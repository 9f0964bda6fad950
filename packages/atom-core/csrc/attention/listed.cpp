#include "attention/listed.h"

namespace atom {

void ListedAttention::run(int64_t token, int64_t first_head, int64_t num_heads) const {
  const KeyRange all{.begin = 0, .end = std::ssize(keys)};
  Scratch scratch;
  if (all.empty()) {
    float* nans = scratch.floats(out.width());
    std::fill_n(nans, round_up(out.width(), kLanes), kNaN);
    for (int64_t row = 0; row < num_heads; row++) narrow(nans, out.width(), out.dtype, out.at(token, first_head + row));
    return;
  }
  Softmax softmax({.num_rows = num_heads,
                   .num_blocks = all.end_block(),
                   .head_dim = queries.width(),
                   .v_head_dim = out.width(),
                   .cache_dtype = cache_dtype,
                   .may_round = may_round,
                   .scale = scale},
                  scratch);
  for (int64_t row = 0; row < num_heads; row++)
    softmax.set_row(row, queries.dtype, queries.at(token, first_head + row), all);
  softmax.add_keys(all, [&](KeyBlock& block) {
    std::copy_n(&keys[block.index * kBlockKeys], block.held.end, block.keys);
    std::copy_n(&values[block.index * kBlockKeys], block.held.end, block.values);
  });
  softmax.finish();
  for (int64_t row = 0; row < num_heads; row++)
    softmax.result(row).write_normalized(out.dtype, out.at(token, first_head + row), sinks, first_head + row);
}

}  // namespace atom
