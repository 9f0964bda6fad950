"""The online softmax (Milakov and Gimelshein, 2018) that the attention kernels share, as FlashAttention uses it.

Each row of a tile is one query head of one token. While blocks of keys go by, a row keeps three things in float32:

    row_max   the greatest score so far
    row_sum   the sum of exp(score - row_max)
    acc       the sum of exp(score - row_max) * value

When row_max grows, the other two are rescaled. The result is acc / row_sum.
"""

import triton
import triton.language as tl

from atom_core.kernels.triton.common import NEG_INF, dot, load_float, store_float


@triton.jit
def load_channels(
    rows: tl.tensor, row_mask: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK] of queries, keys or values: COUNT channels from FIRST on, and then zeros."""
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + FIRST + channel, row_mask[:, None] & (channel < COUNT), other=0.0)


@triton.jit
def online_softmax_start(NUM_ROWS: tl.constexpr, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """acc [NUM_ROWS, BLOCK_V], row_max and row_sum, before any key."""
    acc = tl.zeros((NUM_ROWS, BLOCK_V), tl.float32)
    row_max = tl.full((NUM_ROWS,), NEG_INF, tl.float32)
    row_sum = tl.zeros((NUM_ROWS,), tl.float32)
    return acc, row_max, row_sum


@triton.jit
def softmax_terms(row_max: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a block of scores [rows, keys]: the new row_max, their probs under it, and the factor for earlier sums."""
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    shift = tl.where(new_max == NEG_INF, 0.0, new_max)  # a fully masked row would give inf - inf
    probs = tl.exp(scores - shift[:, None])
    rescale = tl.exp(row_max - shift)
    return new_max, probs, rescale


@triton.jit
def online_softmax_step(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one block of keys, scores [rows, keys] and values [keys, BLOCK_V], into the running result."""
    row_max, probs, rescale = softmax_terms(row_max, scores)
    acc = dot(probs, values, acc * rescale[:, None], values.dtype)
    row_sum = row_sum * rescale + tl.sum(probs, axis=1)
    return acc, row_max, row_sum


@triton.jit
def online_softmax_store(
    out_rows: tl.tensor,
    row_mask: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    sinks: tl.tensor | None,
    head: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Write acc / row_sum, or zeros for a row that saw no key. A head's sink is a score that brings no value."""
    if sinks is not None:
        row_sum += tl.exp(load_float(sinks + head, row_mask) - row_max)
    channel = tl.arange(0, acc.shape[1])[None, :]
    result = acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    store_float(out_rows[:, None] + channel, result, row_mask[:, None] & (channel < V_DIM))
