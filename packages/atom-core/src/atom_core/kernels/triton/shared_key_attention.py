"""DeepSeek-V4's attention: one softmax over a window of recent rows and over compressed rows, which all heads share."""

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.triton.common import (
    MIN_DOT_SIZE,
    NEG_INF,
    UNRANKED,
    cdiv,
    dot,
    nan_unless_finite,
    next_power_of_2,
)
from atom_core.kernels.triton.items import BatchView
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.online_softmax import (
    load_channels,
    online_softmax_start,
    online_softmax_step,
    online_softmax_store,
)
from atom_core.kernels.triton.plan import PlannedCache
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import (
    CacheView,
    HeadView,
    RowView,
    head_ptr,
    optional_view,
    paged_row_ptr,
    row_ptr,
    view,
)

_NO_LIMIT = 2**30


@triton.jit
def _attend_to_cache(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    query: tl.tensor,
    scale: tl.tensor,
    cache: CacheView,
    pages: tl.tensor,
    indices: tl.tensor | None,
    key_start: tl.tensor,
    key_end: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold a range of a request's rows, or of the rows that `indices` lists, into the online softmax."""
    for block_start in range(key_start, key_end, BLOCK_KEYS):
        key_index = block_start + tl.arange(0, BLOCK_KEYS)
        key_mask = key_index < key_end
        if indices is not None:
            key_index = tl.load(indices + key_index, key_mask, other=-1)
            key_mask = key_index >= 0
        key_rows = paged_row_ptr(cache, pages, key_index, key_mask, PAGE_ROWS)
        key = load_channels(key_rows, key_mask, 0, HEAD_DIM, query.shape[1])
        scores = dot(query, tl.trans(key), tl.zeros((query.shape[0], BLOCK_KEYS), tl.float32), key.dtype)
        scores = tl.where(key_mask[None, :], nan_unless_finite(scores * scale), NEG_INF)
        if indices is not None:
            scores = tl.where(key_index[None, :] == UNRANKED, float("nan"), scores)
        acc, row_max, row_sum = online_softmax_step(acc, row_max, row_sum, scores, values=key)
    return acc, row_max, row_sum


@triton.jit
def _attend_shared(
    out: HeadView,
    queries: HeadView,
    sinks: tl.tensor | None,
    topk_indices: RowView | None,
    scale: tl.tensor,
    batch: BatchView,
    recent: CacheView,
    compressed: CacheView | None,
    compressed_page_table: RowView | None,
    WINDOW: tl.constexpr,
    RECENT_PAGE_ROWS: tl.constexpr,
    COMPRESSED_PAGE_ROWS: tl.constexpr,
    TOKENS_PER_ROW: tl.constexpr,
    INDEX_TOPK: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of heads). `batch` has the page table of `recent`."""
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    context_len = tl.load(batch.positions + token) + 1
    request = tl.load(batch.request_ids + token)
    query = load_channels(head_ptr(queries, token, head), head < NUM_HEADS, 0, HEAD_DIM, BLOCK_DIM)

    acc, row_max, row_sum = online_softmax_start(BLOCK_HEADS, BLOCK_DIM)
    window_start = tl.maximum(context_len - WINDOW, 0)
    acc, row_max, row_sum = _attend_to_cache(
        acc,
        row_max,
        row_sum,
        query,
        scale,
        cache=recent,
        pages=row_ptr(batch.page_table, request),
        indices=None,
        key_start=window_start,
        key_end=context_len,
        PAGE_ROWS=RECENT_PAGE_ROWS,
        HEAD_DIM=HEAD_DIM,
        BLOCK_KEYS=BLOCK_KEYS,
    )
    if compressed is not None:
        pages = row_ptr(compressed_page_table, request)
        num_keys = tl.minimum(context_len // TOKENS_PER_ROW, INDEX_TOPK)
        acc, row_max, row_sum = _attend_to_cache(
            acc,
            row_max,
            row_sum,
            query,
            scale,
            cache=compressed,
            pages=pages,
            indices=None if topk_indices is None else row_ptr(topk_indices, token),
            key_start=0,
            key_end=num_keys,
            PAGE_ROWS=COMPRESSED_PAGE_ROWS,
            HEAD_DIM=HEAD_DIM,
            BLOCK_KEYS=BLOCK_KEYS,
        )
    online_softmax_store(head_ptr(out, token, head), head < NUM_HEADS, acc, row_max, row_sum, sinks, head, HEAD_DIM)


def shared_key_attention(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    recent: PlannedCache,
    window: int,
    compressed: PlannedCache | None,
    topk_indices: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> None:
    """`Kernels.shared_key_attention`. Prefill and decode are alike: each token reads its own keys."""
    num_tokens, num_heads, head_dim = out.shape
    tile = launch.tile(TileKind.LATENT, out.dtype)
    launch(
        _attend_shared,
        grid=(num_tokens, cdiv(num_heads, tile.block_m)),
        tile=tile,
        out=view(HeadView, out),
        queries=view(HeadView, queries),
        sinks=sinks,
        topk_indices=optional_view(RowView, topk_indices),
        scale=float(scale),
        batch=recent.plan.batch_view(),
        recent=view(CacheView, recent.rows),
        compressed=view(CacheView, compressed.rows) if compressed else None,
        compressed_page_table=view(RowView, compressed.plan.page_table) if compressed else None,
        WINDOW=window,
        RECENT_PAGE_ROWS=recent.plan.page_size,
        COMPRESSED_PAGE_ROWS=compressed.page_rows if compressed else 1,
        TOKENS_PER_ROW=compressed.tokens_per_row if compressed else 1,
        INDEX_TOPK=_NO_LIMIT if topk_indices is None else topk_indices.shape[1],
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_DIM=next_power_of_2(head_dim, MIN_DOT_SIZE),
        BLOCK_HEADS=tile.block_m,
        BLOCK_KEYS=tile.block_n,
    )
