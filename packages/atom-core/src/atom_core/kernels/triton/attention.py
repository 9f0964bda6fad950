"""FlashAttention (Dao et al., 2022) over work items. One kernel serves paged, latent, sparse and unmasked attention.

items.py cuts a step into the items, and online_softmax.py explains acc, row_max and row_sum. For a tile `_attend`
writes the result. For a share it writes a partial result, and `_merge` combines those of a token.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from atom_core.kernels.triton.common import (
    MIN_DOT_SIZE,
    NEG_INF,
    UNRANKED,
    cdiv,
    dot,
    is_finite,
    load_float,
    nan_unless_finite,
    next_power_of_2,
)
from atom_core.kernels.triton.items import (
    FIRST_ITEM,
    FIRST_TOKEN,
    ITEM_COLUMNS,
    KEY_END,
    KEY_START,
    MERGE_COLUMNS,
    NUM_ITEMS,
    NUM_TOKENS,
    SPLIT_UNIT,
    TOKEN,
    BatchView,
    Table,
    item_table,
)
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.online_softmax import (
    load_channels,
    online_softmax_start,
    online_softmax_step,
    online_softmax_store,
    softmax_terms,
)
from atom_core.kernels.triton.plan import QueryTile, TritonPlan
from atom_core.kernels.triton.small_floats import as_codes, widened
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import (
    CacheView,
    HeadView,
    RowView,
    cache_ptr,
    head_ptr,
    optional_view,
    row_ptr,
    view,
)
from atom_core.runtime.state import ONE_PAGE

# The stretches of an item's keys.
_BEFORE_DIAGONAL = tl.constexpr(0)
_MASKED = tl.constexpr(1)
_SECOND_PASS = tl.constexpr(2)


class HeadDims(NamedTuple):
    """A head's channels, and the sides of the tiles that hold them.

    A wide query or key is read as a main part and a tail, since padding it to a power of two could double the work.
    In MLA the main part is the latent, and the tail is the rotary channels.
    """

    main: int
    tail: int
    v: int
    block_main: int
    block_tail: int
    block_v: int


@triton.jit
def _attend(
    out: HeadView,
    lse: RowView | None,
    queries: HeadView,
    keys: CacheView,
    values: CacheView | None,
    sinks: tl.tensor | None,
    topk_indices: RowView | None,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    items: Table,
    batch: BatchView | None,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCKS_IN_PAGES: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """Grid: (workers, KV heads times blocks of the GROUP_SIZE query heads of each). Workers take the items in turn.

    A tile's rows are BLOCK_TOKENS tokens times BLOCK_HEADS query heads, which all read the same KV head.
    DIMS is a HeadDims, and a WINDOW of 0 means none. What is None selects the variant:

    lse: if given, `out` and `lse` have a row for each item, and get its partial result and its log-sum-exp.
    values: if None, a value is the main part of its key, as in MLA.
    topk_indices: if given, an item has one token, and its key range counts entries of that token's list.
    soft_cap: if given, it bounds the scores through a tanh.
    batch: if None, all the keys are in page 0, and every query sees them all.

    With BLOCKS_IN_PAGES no block of keys crosses a page's end. The blocks that all of a tile's tokens see need no mask.
    A masked key has a prob of 0, but 0 times NaN is NaN. So on the diagonal each value that is not finite moves into
    its score, which the mask does hide. A window masks all blocks, so it does that only in a second pass, if needed.
    """
    IS_CAUSAL_TILE: tl.constexpr = BLOCK_TOKENS > 1 and batch is not None
    FIRST_STRETCH: tl.constexpr = _BEFORE_DIAGONAL if IS_CAUSAL_TILE and WINDOW == 0 else _MASKED
    LAST_STRETCH: tl.constexpr = _SECOND_PASS if IS_CAUSAL_TILE and WINDOW != 0 else _MASKED
    NUM_ROWS: tl.constexpr = BLOCK_TOKENS * BLOCK_HEADS
    BLOCKS_PER_GROUP: tl.constexpr = (GROUP_SIZE + BLOCK_HEADS - 1) // BLOCK_HEADS
    kv_head = tl.program_id(1) // BLOCKS_PER_GROUP
    tile_row = tl.arange(0, NUM_ROWS)
    head_in_group = tl.program_id(1) % BLOCKS_PER_GROUP * BLOCK_HEADS + tile_row % BLOCK_HEADS
    head = kv_head * GROUP_SIZE + head_in_group

    for item in range(tl.program_id(0), tl.load(items.length), tl.num_programs(0)):
        entry = items.rows + ITEM_COLUMNS * item
        first_token = tl.load(entry + FIRST_TOKEN)
        key_start = tl.load(entry + KEY_START)
        key_end = tl.load(entry + KEY_END)
        token_in_item = tile_row // BLOCK_HEADS
        token = first_token + token_in_item
        row_mask = (token_in_item < tl.load(entry + NUM_TOKENS)) & (head_in_group < GROUP_SIZE)

        query_rows = head_ptr(queries, token, head)
        query = load_channels(query_rows, row_mask, 0, DIMS.main, DIMS.block_main)
        if DIMS.tail:
            query_tail = load_channels(query_rows, row_mask, DIMS.main, DIMS.tail, DIMS.block_tail)
        if batch is not None:
            position = tl.load(batch.positions + token, row_mask, other=-1)
            pages = row_ptr(batch.page_table, tl.load(batch.request_ids + first_token))

        acc, row_max, row_sum = online_softmax_start(NUM_ROWS, DIMS.block_v)
        diagonal = key_start
        if batch is not None and FIRST_STRETCH == _BEFORE_DIAGONAL:
            diagonal = (tl.load(batch.positions + first_token) + 1) // BLOCK_KEYS * BLOCK_KEYS
        for stretch in tl.static_range(FIRST_STRETCH, LAST_STRETCH + 1):
            start = diagonal if stretch == _MASKED else key_start
            end = diagonal if stretch == _BEFORE_DIAGONAL else key_end
            if stretch == _SECOND_PASS:
                # Keep a finite result, and leave the loop below no keys. Otherwise start over.
                all_finite = tl.min(is_finite(acc).to(tl.int32)) > 0
                acc = tl.where(all_finite, acc, 0.0)
                row_max = tl.where(all_finite, row_max, NEG_INF)
                row_sum = tl.where(all_finite, row_sum, 0.0)
                end = tl.where(all_finite, start, end)
            # The first stretch is the long one. Fetching ahead in the others would spill registers.
            for block_start in tl.range(start, end, BLOCK_KEYS, num_stages=None if stretch == FIRST_STRETCH else 1):
                # Which keys these are, where they lie, and which rows may see them.
                key_index = block_start + tl.arange(0, BLOCK_KEYS)
                key_mask = tl.full((BLOCK_KEYS,), True, tl.int1) if stretch == _BEFORE_DIAGONAL else key_index < end
                if topk_indices is not None:
                    key_index = tl.load(row_ptr(topk_indices, first_token) + key_index, key_mask, other=-1)
                    key_mask = key_index >= 0
                visible = key_mask[None, :]
                if batch is None:
                    page = key_index * 0
                    row_in_page = key_index
                else:
                    if BLOCKS_IN_PAGES:
                        page = tl.load(pages + block_start // PAGE_SIZE)
                        row_in_page = block_start % PAGE_SIZE + tl.arange(0, BLOCK_KEYS)
                    else:
                        page = tl.load(pages + key_index // PAGE_SIZE, key_mask, other=0)
                        row_in_page = key_index % PAGE_SIZE
                    if BLOCK_TOKENS > 1 and stretch != _BEFORE_DIAGONAL:  # a lone token sees its whole key range
                        distance = position[:, None] - key_index[None, :]
                        visible = visible & (distance >= 0) & ((distance < WINDOW) | (WINDOW == 0))

                key_rows = cache_ptr(keys, page, row_in_page) + kv_head.to(tl.int64) * keys.head_stride
                key = load_channels(key_rows, key_mask, 0, DIMS.main, DIMS.block_main)
                key = widened(key, query.dtype, NATIVE_FP8)
                scores = dot(query, tl.trans(key), tl.zeros((NUM_ROWS, BLOCK_KEYS), tl.float32), key.dtype)
                if DIMS.tail:
                    key_tail = load_channels(key_rows, key_mask, DIMS.main, DIMS.tail, DIMS.block_tail)
                    key_tail = widened(key_tail, query.dtype, NATIVE_FP8)
                    scores = dot(query_tail, tl.trans(key_tail), scores, key.dtype)
                if values is None:
                    value = key
                else:
                    value_rows = cache_ptr(values, page, row_in_page) + kv_head.to(tl.int64) * values.head_stride
                    value = load_channels(value_rows, key_mask, 0, DIMS.v, DIMS.block_v)
                    value = widened(value, query.dtype, NATIVE_FP8)

                scores = nan_unless_finite(scores * scale)
                if soft_cap is not None:
                    scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)
                if IS_CAUSAL_TILE and stretch == LAST_STRETCH:
                    channel_is_finite = is_finite(value)
                    value_is_finite = tl.min(channel_is_finite.to(tl.int32), axis=1)[None, :] > 0
                    scores = tl.where(value_is_finite, scores, float("nan"))
                    value = tl.where(channel_is_finite, value, tl.zeros_like(value))
                if stretch != _BEFORE_DIAGONAL:
                    scores = tl.where(visible, scores, NEG_INF)
                if topk_indices is not None:
                    scores = tl.where(key_index[None, :] == UNRANKED, float("nan"), scores)
                acc, row_max, row_sum = online_softmax_step(acc, row_max, row_sum, scores, value)

        if lse is None:
            online_softmax_store(head_ptr(out, token, head), row_mask, acc, row_max, row_sum, sinks, head, DIMS.v)
        else:
            item_of_row = token * 0 + item
            # The sinks wait for the merge, so that they count once.
            online_softmax_store(head_ptr(out, item_of_row, head), row_mask, acc, row_max, row_sum, None, head, DIMS.v)
            tl.store(row_ptr(lse, item_of_row) + head, row_max + tl.log(row_sum), row_mask)


@triton.jit
def _merge(
    out: HeadView,
    partials: HeadView,
    lse: RowView,
    sinks: tl.tensor | None,
    merges: Table,
    NUM_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> None:
    """Grid: (merges, blocks of heads). A softmax over a token's items, with `lse` for scores and `partials` for values.

    `partials` is [num_items, NUM_HEADS, V_DIM], and `lse` is [num_items, NUM_HEADS].
    """
    if tl.program_id(0) >= tl.load(merges.length):
        return
    entry = merges.rows + MERGE_COLUMNS * tl.program_id(0)
    token = tl.load(entry + TOKEN)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    channel = tl.arange(0, BLOCK_V)[None, None, :]
    item_start = tl.load(entry + FIRST_ITEM)
    item_end = item_start + tl.load(entry + NUM_ITEMS)
    acc, row_max, row_sum = online_softmax_start(BLOCK_HEADS, BLOCK_V)
    for first_item in range(item_start, item_end, BLOCK_ITEMS):
        item = (first_item + tl.arange(0, BLOCK_ITEMS))[None, :]
        mask = (item < item_end) & (head < NUM_HEADS)[:, None]
        scores = tl.load(row_ptr(lse, item) + head[:, None], mask, other=NEG_INF)
        row_max, probs, rescale = softmax_terms(row_max, scores)
        partial_ptrs = head_ptr(partials, item, head[:, None])[:, :, None] + channel
        partial = load_float(partial_ptrs, mask[:, :, None] & (channel < V_DIM))
        acc = acc * rescale[:, None] + tl.sum(partial * probs[:, :, None], axis=1)
        row_sum = row_sum * rescale + tl.sum(probs, axis=1)
    online_softmax_store(head_ptr(out, token, head), head < NUM_HEADS, acc, row_max, row_sum, sinks, head, V_DIM)


@functools.cache
def _head_dims(k_dim: int, v_dim: int, values_in_keys: bool) -> HeadDims:
    if values_in_keys:
        main = v_dim
    elif k_dim <= 128:
        main = k_dim
    else:
        main = 1 << (k_dim.bit_length() - 1)  # the greatest power of two that fits
    tail = k_dim - main
    return HeadDims(
        main=main,
        tail=tail,
        v=v_dim,
        block_main=next_power_of_2(main, MIN_DOT_SIZE),
        block_tail=next_power_of_2(tail, MIN_DOT_SIZE),
        block_v=next_power_of_2(v_dim, MIN_DOT_SIZE),
    )


@functools.cache
def _tile_kind(dims: HeadDims, query_tile: QueryTile) -> TileKind:
    widest = max(dims.block_main, dims.block_tail, dims.block_v)
    if widest > 256:
        return TileKind.LATENT
    if widest > 128 or dims.tail:
        return TileKind.WIDE_HEADS
    return TileKind.DECODE if query_tile.num_tokens * query_tile.num_heads <= 16 else TileKind.PREFILL


def compute_dtype(cache: Tensor, queries: Tensor) -> torch.dtype:
    """What attention multiplies in."""
    return queries.dtype if cache.itemsize == 1 else cache.dtype


def paged_attention(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None,
    plan: TritonPlan,
    scale: float,
    sinks: Tensor | None = None,
    topk_indices: Tensor | None = None,
    soft_cap: float = 0.0,
) -> None:
    """`Kernels.attention`. Without `values` they are the keys' first channels, which makes it absorbed MLA."""
    num_tokens, num_heads, v_dim = out.shape
    _, _, num_kv_heads, k_dim = keys.shape
    if not num_tokens:
        return
    group_size = num_heads // num_kv_heads
    dims = _head_dims(k_dim, v_dim, values is None)
    dtype = compute_dtype(keys, queries)

    def attend(items: Table, num_workers: int, query_tile: QueryTile, results: Tensor, lse: Tensor | None) -> None:
        tile = launch.tile(_tile_kind(dims, query_tile), dtype)  # for keys, warps and stages: the plan cut the rows
        starts_at_blocks = not (plan.window or plan.index_topk) and (lse is None or SPLIT_UNIT % tile.block_n == 0)
        launch(
            _attend,
            grid=(num_workers, num_kv_heads * cdiv(group_size, query_tile.num_heads)),
            tile=tile,
            out=view(HeadView, results),
            lse=optional_view(RowView, lse),
            queries=view(HeadView, queries),
            keys=view(CacheView, as_codes(keys)),
            values=None if values is None else view(CacheView, as_codes(values)),
            sinks=sinks,
            topk_indices=optional_view(RowView, topk_indices),
            scale=float(scale),
            soft_cap=float(soft_cap) or None,
            items=items,
            batch=plan.batch_view(),
            PAGE_SIZE=plan.page_size,
            WINDOW=plan.window,
            GROUP_SIZE=group_size,
            DIMS=dims,
            BLOCK_TOKENS=query_tile.num_tokens,
            BLOCK_HEADS=query_tile.num_heads,
            BLOCK_KEYS=tile.block_n,
            BLOCKS_IN_PAGES=starts_at_blocks and plan.page_size % tile.block_n == 0,
            NATIVE_FP8=launch.target.has_fp8,
        )

    if plan.max_tiles:
        attend(plan.tiles, plan.max_tiles, plan.prefill_tile, out, lse=None)
    max_shares = plan.max_merges + plan.num_workers
    partials = launch.scratch("partials", max_shares, num_heads, v_dim)
    lse = launch.scratch("lse", max_shares, num_heads)
    attend(plan.shares, plan.num_workers, plan.decode_tile, partials, lse)
    block_heads = max(1, 512 // dims.block_v)
    launch(
        _merge,
        grid=(plan.max_merges, cdiv(num_heads, block_heads)),
        out=view(HeadView, out),
        partials=view(HeadView, partials),
        lse=view(RowView, lse),
        sinks=sinks,
        merges=plan.merges,
        NUM_HEADS=num_heads,
        V_DIM=v_dim,
        BLOCK_V=dims.block_v,
        BLOCK_HEADS=block_heads,
        BLOCK_ITEMS=8,
    )


def _as_pages(rows: Tensor) -> CacheView:
    """Any row may start a page, which goes on to the last."""
    return CacheView(rows, page_stride=rows.stride(0), row_stride=rows.stride(0), head_stride=rows.stride(1))


def unpaged_attention(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    items: Table,
    max_items: int,
    tile_tokens: int,
    batch: BatchView | None,
) -> None:
    """Over keys and values [rows, num_kv_heads, head_dim]. Each request's one "page" in `batch` is its first row."""
    _, num_heads, v_dim = out.shape
    _, num_kv_heads, k_dim = keys.shape
    dims = _head_dims(k_dim, v_dim, values_in_keys=False)
    tile = launch.tile(_tile_kind(dims, QueryTile(tile_tokens, num_heads=1)), keys.dtype)
    launch(
        _attend,
        grid=(max_items, num_heads),
        tile=tile,
        out=view(HeadView, out),
        lse=None,
        queries=view(HeadView, queries),
        keys=_as_pages(keys),
        values=_as_pages(values),
        sinks=None,
        topk_indices=None,
        scale=float(scale),
        soft_cap=None,
        items=items,
        batch=batch,
        PAGE_SIZE=ONE_PAGE,
        WINDOW=0,
        GROUP_SIZE=num_heads // num_kv_heads,
        DIMS=dims,
        BLOCK_TOKENS=tile_tokens,
        BLOCK_HEADS=1,
        BLOCK_KEYS=tile.block_n,
        BLOCKS_IN_PAGES=True,
        NATIVE_FP8=False,
    )


def full_attention(launch: Launcher, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
    """`Kernels.full_attention`. It has no plan: an item is a tile of tokens, with all the keys."""
    num_tokens, num_heads, v_dim = out.shape
    if padding := -v_dim % 16:  # rows of another width could not be read as vectors
        wide_out = out.new_empty(num_tokens, num_heads, v_dim + padding)
        queries, keys, values = (pad(tensor, (0, padding)) for tensor in (queries, keys, values))
        full_attention(launch, wide_out, queries, keys, values, scale)
        out.copy_(wide_out[..., :v_dim])
        return

    tile_tokens = launch.target.tiles[TileKind.PREFILL].block_m
    first_token = torch.arange(0, num_tokens, tile_tokens, dtype=torch.int32, device=out.device)
    items = item_table(
        first_token=first_token,
        num_tokens=(num_tokens - first_token).clamp(max=tile_tokens),
        key_start=torch.zeros_like(first_token),
        key_end=torch.full_like(first_token, len(keys)),
    )
    unpaged_attention(launch, out, queries, keys, values, scale, items, len(first_token), tile_tokens, batch=None)
