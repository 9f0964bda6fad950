"""DeepSeek-V4's compressor, which pools each block of tokens into one row of a compressed cache."""

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.triton.common import NEG_INF, cdiv, load_float, nan_unless_finite, next_power_of_2, store_float
from atom_core.kernels.triton.items import BatchView
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.plan import PlannedCache
from atom_core.kernels.triton.views import CacheView, RowView, paged_row_ptr, row_ptr, view

_TILE_ELEMENTS = 2048


@triton.jit
def _pool(
    out: RowView,
    values: CacheView,
    gates: CacheView,
    bias: RowView,
    batch: BatchView,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    POOLED_BLOCKS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of channels). A token that ends a block of RATIO tokens pools the last POOLED_BLOCKS.

    That is 2 where blocks overlap. The earlier block then gives its first HEAD_DIM channels, and the later its last.
    """
    token = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    context_len = tl.load(batch.positions + token) + 1
    pooled = tl.zeros((BLOCK_DIM,), tl.float32)
    if (context_len > 0) & (context_len % RATIO == 0):
        tile_row = tl.arange(0, BLOCK_ROWS)[:, None]
        pages = row_ptr(batch.page_table, tl.load(batch.request_ids + token))
        row = context_len - POOLED_BLOCKS * RATIO + tile_row
        cache_channel = tile_row // RATIO * HEAD_DIM + channel[None, :]
        row_mask = (row >= 0) & (row < context_len)
        mask = row_mask & (channel < HEAD_DIM)[None, :]

        scores = load_float(paged_row_ptr(gates, pages, row, row_mask, PAGE_SIZE) + cache_channel, mask)
        scores += load_float(row_ptr(bias, tile_row % RATIO) + cache_channel, mask)
        scores = tl.where(row_mask, nan_unless_finite(scores), NEG_INF)
        probs = tl.exp(scores - tl.max(scores, axis=0, keep_dims=True))
        value = load_float(paged_row_ptr(values, pages, row, row_mask, PAGE_SIZE) + cache_channel, mask)
        pooled = tl.sum(probs * value, axis=0) / tl.sum(probs, axis=0)
    store_float(row_ptr(out, token) + channel, pooled, channel < HEAD_DIM)


def compress_tokens(launch: Launcher, out: Tensor, values: PlannedCache, gates: Tensor, bias: Tensor) -> None:
    """`Kernels.compress_tokens`."""
    num_tokens, head_dim = out.shape
    ratio, cache_dim = bias.shape
    pooled_blocks = cache_dim // head_dim
    block_rows = next_power_of_2(pooled_blocks * ratio)
    block_dim = min(next_power_of_2(head_dim), max(16, _TILE_ELEMENTS // block_rows))
    launch(
        _pool,
        grid=(num_tokens, cdiv(head_dim, block_dim)),
        out=view(RowView, out),
        values=view(CacheView, values.rows),
        gates=view(CacheView, gates),
        bias=view(RowView, bias),
        batch=values.plan.batch_view(),
        PAGE_SIZE=values.plan.page_size,
        RATIO=ratio,
        POOLED_BLOCKS=pooled_blocks,
        HEAD_DIM=head_dim,
        BLOCK_ROWS=block_rows,
        BLOCK_DIM=block_dim,
    )
