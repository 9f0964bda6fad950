"""DeepSeek-V3.2's indexer. One kernel scores each cached row for each token, and a second keeps the best rows."""

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.triton.common import (
    MIN_DOT_SIZE,
    UNRANKED,
    at_least,
    cdiv,
    dot,
    is_finite,
    load_float,
    nan_unless_finite,
    next_power_of_2,
)
from atom_core.kernels.triton.items import BatchView
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.plan import PlannedCache
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import CacheView, HeadView, RowView, head_ptr, paged_row_ptr, row_ptr, view

_MAX_SCORES = 1 << 26
"""Tokens go in chunks, so that the scratch memory holds about this many scores at most."""


@triton.jit
def _score(
    scores: RowView,
    queries: HeadView,
    head_weights: RowView,
    keys: CacheView,
    batch: BatchView,
    PAGE_ROWS: tl.constexpr,
    TOKENS_PER_ROW: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Grid: (tokens, workers that take a token's blocks of keys in turn). Fills scores [num_tokens, rows]."""
    token = tl.program_id(0)
    head = tl.arange(0, BLOCK_HEADS)[None, :]
    channel = tl.arange(0, BLOCK_DIM)
    num_rows = (tl.load(batch.positions + token) + 1) // TOKENS_PER_ROW
    pages = row_ptr(batch.page_table, tl.load(batch.request_ids + token))
    query_ptrs = head_ptr(queries, token, head) + channel[:, None]
    query = tl.load(query_ptrs, (head < NUM_HEADS) & (channel < HEAD_DIM)[:, None], other=0.0)
    head_weight = load_float(row_ptr(head_weights, token) + head, head < NUM_HEADS)

    for block_start in range(tl.program_id(1) * BLOCK_KEYS, num_rows, tl.num_programs(1) * BLOCK_KEYS):
        row = block_start + tl.arange(0, BLOCK_KEYS)
        row_mask = row < num_rows
        key_ptrs = paged_row_ptr(keys, pages, row, row_mask, PAGE_ROWS)[:, None] + channel[None, :]
        key = tl.load(key_ptrs, row_mask[:, None] & (channel < HEAD_DIM)[None, :], other=0.0)
        products = dot(key, query, tl.zeros((BLOCK_KEYS, BLOCK_HEADS), tl.float32), key.dtype)
        rectified = at_least(nan_unless_finite(products), 0.0)
        tl.store(row_ptr(scores, token) + row, tl.sum(rectified * head_weight, axis=1), row_mask)


@triton.jit
def _load_sort_keys(scores: tl.tensor, row: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """Whole numbers below 2 ** 32 that sort as the scores do. Both zeros get the same one."""
    score = load_float(scores + row, row < num_rows)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(bits < 0, -1 - bits, bits + 2147483648)


@triton.jit
def _select(
    topk_indices: RowView,
    scores: RowView,
    positions: tl.tensor,
    TOKENS_PER_ROW: tl.constexpr,
    INDEX_TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens,). A radix select finds the lowest sort key that is kept, a byte at a time from the top.

    Every row above that threshold is kept, and the first of those that tie with it.
    """
    token = tl.program_id(0)
    byte = tl.arange(0, 256)
    num_rows = (tl.load(positions + token) + 1) // TOKENS_PER_ROW
    token_scores = row_ptr(scores, token)
    threshold = tl.zeros((), tl.int64)  # its bytes so far
    ties_wanted = tl.minimum(num_rows, INDEX_TOPK)  # how many to keep of the rows that begin with those bytes
    unranked = 0
    if num_rows > INDEX_TOPK:
        for block_start in range(0, num_rows, BLOCK):
            row = block_start + tl.arange(0, BLOCK)
            score = load_float(token_scores + row, row < num_rows)
            unranked |= tl.max(tl.where(is_finite(score), 0, 1))
        for byte_index in range(4):
            shift = 24 - 8 * byte_index
            histogram = tl.zeros((256,), tl.int32)
            for block_start in range(0, num_rows, BLOCK):
                row = block_start + tl.arange(0, BLOCK)
                prefix = _load_sort_keys(token_scores, row, num_rows) >> shift
                next_byte = (prefix & 255).to(tl.int32)
                histogram += tl.histogram(next_byte, 256, mask=(row < num_rows) & (prefix >> 8 == threshold))
            rows_at_or_above = tl.cumsum(histogram, axis=0, reverse=True)
            threshold_byte = tl.sum((rows_at_or_above >= ties_wanted).to(tl.int32)) - 1
            threshold = threshold * 256 + threshold_byte
            ties_wanted = ties_wanted - tl.sum(tl.where(byte > threshold_byte, histogram, 0))

    num_kept = 0
    for block_start in range(0, tl.where(unranked > 0, 0, num_rows), BLOCK):
        row = block_start + tl.arange(0, BLOCK)
        sort_key = _load_sort_keys(token_scores, row, num_rows)
        tied = ((sort_key == threshold) & (row < num_rows)).to(tl.int32)
        above = (sort_key > threshold) & (row < num_rows)
        early_tie = (tied > 0) & (tl.cumsum(tied, axis=0) <= ties_wanted)
        kept = (above | early_tie).to(tl.int32)
        tl.store(row_ptr(topk_indices, token) + num_kept + tl.cumsum(kept, axis=0) - 1, row, kept > 0)
        num_kept = num_kept + tl.sum(kept)
        ties_wanted = ties_wanted - tl.sum(tied)
    for block_start in range(num_kept, INDEX_TOPK, BLOCK):
        column = block_start + tl.arange(0, BLOCK)
        tl.store(row_ptr(topk_indices, token) + column, tl.where(unranked > 0, UNRANKED, -1), column < INDEX_TOPK)


def indexer_topk(
    launch: Launcher, topk_indices: Tensor, queries: Tensor, head_weights: Tensor, keys: PlannedCache
) -> None:
    """`Kernels.indexer_topk`."""
    num_tokens, num_heads, head_dim = queries.shape
    plan = keys.plan
    tile = launch.tile(TileKind.INDEXER, keys.rows.dtype)
    max_rows = max(1, plan.page_table.shape[1] * keys.page_rows)
    chunk_size = max(16, _MAX_SCORES // max_rows // 16 * 16)
    for first_token in range(0, num_tokens, chunk_size):
        chunk = slice(first_token, first_token + chunk_size)
        chunk_tokens = min(chunk_size, num_tokens - first_token)
        scores = view(RowView, launch.scratch("scores", chunk_tokens, max_rows))
        batch = BatchView(plan.positions[chunk], plan.request_ids[chunk], view(RowView, plan.page_table))
        launch(
            _score,
            grid=(chunk_tokens, cdiv(2 * launch.target.num_sms, chunk_tokens)),
            tile=tile,
            scores=scores,
            queries=view(HeadView, queries[chunk]),
            head_weights=view(RowView, head_weights[chunk]),
            keys=view(CacheView, keys.rows),
            batch=batch,
            PAGE_ROWS=keys.page_rows,
            TOKENS_PER_ROW=keys.tokens_per_row,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            BLOCK_HEADS=next_power_of_2(num_heads, MIN_DOT_SIZE),
            BLOCK_DIM=next_power_of_2(head_dim, MIN_DOT_SIZE),
            BLOCK_KEYS=tile.block_n,
        )
        launch(
            _select,
            grid=(chunk_tokens,),
            num_warps=8,
            topk_indices=view(RowView, topk_indices[chunk]),
            scores=scores,
            positions=batch.positions,
            TOKENS_PER_ROW=keys.tokens_per_row,
            INDEX_TOPK=topk_indices.shape[1],
            BLOCK=2048,
        )
