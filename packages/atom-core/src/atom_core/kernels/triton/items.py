"""The kernel that cuts a step into attention's work items. An item is some tokens of one request, and a range of keys.

A request with many new tokens is cut into tiles of tokens, each with all its keys. One with few is split: each item is
one token with a share of its keys, so that all workers get about as many (split-KV, as in Flash-Decoding). The padding
counts as one more request, whose context is empty. In MLA a prompt may be expanded instead, as latent.py explains.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.triton.views import RowView, row_ptr

SPLIT_UNIT = 64
"""The keys of a full share are a multiple of this many."""
EXPANDED_BLOCK = 64
"""The tokens in an expanded tile, and the keys that are made at a time."""


class ItemColumn(IntEnum):
    """The columns of a table of work items."""

    FIRST_TOKEN = 0
    NUM_TOKENS = 1
    KEY_START = 2
    KEY_END = 3


class MergeColumn(IntEnum):
    """The columns of a table of the tokens that were split."""

    TOKEN = 0
    FIRST_ITEM = 1
    NUM_ITEMS = 2


ITEM_COLUMNS = tl.constexpr(len(ItemColumn))
FIRST_TOKEN = tl.constexpr(ItemColumn.FIRST_TOKEN.value)
NUM_TOKENS = tl.constexpr(ItemColumn.NUM_TOKENS.value)
KEY_START = tl.constexpr(ItemColumn.KEY_START.value)
KEY_END = tl.constexpr(ItemColumn.KEY_END.value)
MERGE_COLUMNS = tl.constexpr(len(MergeColumn))
TOKEN = tl.constexpr(MergeColumn.TOKEN.value)
FIRST_ITEM = tl.constexpr(MergeColumn.FIRST_ITEM.value)
NUM_ITEMS = tl.constexpr(MergeColumn.NUM_ITEMS.value)
_SPLIT_UNIT = tl.constexpr(SPLIT_UNIT)
_EXPANDED_BLOCK = tl.constexpr(EXPANDED_BLOCK)
_FEWEST_EXPANDED = tl.constexpr(32)
"""Fewer new tokens do not pay for expanding those before them."""
_BLOCK = tl.constexpr(256)


class Table(NamedTuple):
    """int32 rows, and how many of them this step has. That count stays on the device."""

    rows: tl.tensor
    length: tl.tensor


class BatchView(NamedTuple):
    """What a kernel needs to find a token's rows in a paged cache."""

    positions: tl.tensor
    """[num_tokens]. Padding has -1."""
    request_ids: tl.tensor
    """[num_tokens]: each token's row of the page table."""
    page_table: RowView


class Expansion(NamedTuple):
    """The requests of a step whose keys and values MLA makes anew."""

    tiles: Table
    key_blocks: Table
    """Items whose first token only names the request."""
    first_rows: tl.tensor
    """[num_requests]: where each starts in the workspace."""
    is_absorbed: tl.tensor
    """[num_tokens]: true for the tokens of the other requests."""


class Cutting(NamedTuple):
    """What is compiled into the kernel. A `window` or an `index_topk` of 0 means none."""

    page_size: int
    window: int
    index_topk: int
    tile_tokens: int
    num_workers: int
    block_requests: int
    """More than there are requests."""


def item_table(first_token: Tensor, num_tokens: Tensor, key_start: Tensor, key_end: Tensor) -> Table:
    """From its columns."""
    rows = torch.stack([first_token, num_tokens, key_start, key_end], dim=1)
    return Table(rows, rows.new_full((1,), len(rows)))


@triton.jit
def _key_range(position: tl.tensor, num_tokens: tl.tensor, CUTTING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys that `num_tokens` tokens from `position` read. In sparse attention they count `topk_indices`."""
    start = tl.maximum(position - CUTTING.window + 1, 0) if CUTTING.window else position * 0
    end = tl.where(position >= 0, position + num_tokens, 0)
    if CUTTING.index_topk:
        end = tl.minimum(end, CUTTING.index_topk)
    return start, end


@triton.jit
def _store_items(
    table: Table,
    item: tl.tensor,
    mask: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    key_start: tl.tensor,
    key_end: tl.tensor,
) -> None:
    entry = table.rows + item * ITEM_COLUMNS
    tl.store(entry + FIRST_TOKEN, first_token, mask)
    tl.store(entry + NUM_TOKENS, num_tokens, mask)
    tl.store(entry + KEY_START, key_start, mask)
    tl.store(entry + KEY_END, key_end, mask)


@triton.jit
def _of_this_request(by_request: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, by_request.shape[0]) == tl.program_id(0), by_request, 0))


@triton.jit
def _claim_rows(table: Table, counts: tl.tensor) -> tl.tensor:
    """The first row of this program's request, given every request's count. The first program sets the length."""
    tl.store(table.length, tl.sum(counts), tl.program_id(0) == 0)
    return tl.sum(tl.where(tl.arange(0, counts.shape[0]) < tl.program_id(0), counts, 0))


@triton.jit
def _cut_tiles(
    tiles: Table,
    tokens_by_request: tl.tensor,
    first_token: tl.tensor,
    first_position: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    CUTTING: tl.constexpr,
) -> None:
    first_tile = _claim_rows(tiles, tl.cdiv(tokens_by_request, TILE_TOKENS))
    num_tokens = _of_this_request(tokens_by_request)
    for done in range(0, tl.cdiv(num_tokens, TILE_TOKENS), _BLOCK):
        tile = done + tl.arange(0, _BLOCK)
        offset = tile * TILE_TOKENS
        count = tl.minimum(num_tokens - offset, TILE_TOKENS)
        key_start, key_end = _key_range(first_position + offset, count, CUTTING)
        _store_items(tiles, first_tile + tile, count > 0, first_token + offset, count, key_start, key_end)


@triton.jit
def _cut_key_blocks(expansion: Expansion, keys_by_request: tl.tensor, first_token: tl.tensor) -> None:
    num_keys = _of_this_request(keys_by_request)
    tl.store(expansion.first_rows + tl.program_id(0), _of_this_request(tl.cumsum(keys_by_request)) - num_keys)
    first_block = _claim_rows(expansion.key_blocks, tl.cdiv(keys_by_request, _EXPANDED_BLOCK))
    for done in range(0, tl.cdiv(num_keys, _EXPANDED_BLOCK), _BLOCK):
        block = done + tl.arange(0, _BLOCK)
        start = block * _EXPANDED_BLOCK
        end = tl.minimum(start + _EXPANDED_BLOCK, num_keys)
        _store_items(expansion.key_blocks, first_block + block, start < end, first_token, 0, start, end)


@triton.jit(
    do_not_specialize=["host_row_stride", "num_pages", "num_requests", "num_tokens", "most_split", "most_expanded"],
    do_not_specialize_on_alignment=["query_starts", "context_lens", "host_pages", "host_slots"],
)
def cut_step(
    batch: BatchView,
    slots: tl.tensor,
    tiles: Table,
    shares: Table,
    merges: Table,
    expansion: Expansion | None,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    host_pages: tl.tensor,
    host_slots: tl.tensor,
    host_row_stride: tl.tensor,
    num_pages: tl.tensor,
    num_requests: tl.tensor,
    num_tokens: tl.tensor,
    most_split: tl.tensor,
    most_expanded: tl.tensor,
    CUTTING: tl.constexpr,
) -> None:
    """Grid: (requests + 1,). Each program counts the items of all requests, and then writes those of its own.

    It fills the first six arguments from the host's batch. A request of at most `most_split` new tokens is split.
    The contexts of those that are expanded have `most_expanded` tokens between them.
    """
    every = tl.arange(0, CUTTING.block_requests)
    starts = tl.load(query_starts + every, every <= num_requests, other=num_tokens).to(tl.int32)
    ends = tl.load(query_starts + every + 1, every < num_requests, other=num_tokens).to(tl.int32)
    lengths = tl.load(context_lens + every, every < num_requests, other=0).to(tl.int32)
    query_lens = ends - starts
    split_tokens = tl.where(query_lens <= most_split, query_lens, 0)
    first_keys, key_ends = _key_range(lengths - 1, 1, CUTTING)
    num_keys = key_ends - first_keys
    all_keys = tl.sum(split_tokens.to(tl.int64) * num_keys)
    keys_per_share = (all_keys // (CUTTING.num_workers * _SPLIT_UNIT) + 1).to(tl.int32) * _SPLIT_UNIT
    share_counts = tl.maximum(tl.cdiv(num_keys, keys_per_share), 1)
    tiled_tokens = query_lens - split_tokens

    request = tl.program_id(0)
    first_token = _of_this_request(starts)
    query_len = _of_this_request(query_lens)
    context_len = _of_this_request(lengths)
    first_position = context_len - query_len
    if expansion is not None:
        pays = (lengths > 0) & (tiled_tokens >= tl.minimum(lengths, _FEWEST_EXPANDED)) & (lengths <= most_expanded)
        is_expanded = pays & (tl.cumsum(tl.where(pays, lengths, 0).to(tl.int64)) <= most_expanded)
        _cut_key_blocks(expansion, tl.where(is_expanded, lengths, 0), first_token)
        expanded_tokens = tl.where(is_expanded, tiled_tokens, 0)
        _cut_tiles(expansion.tiles, expanded_tokens, first_token, first_position, _EXPANDED_BLOCK, CUTTING)
        tiled_tokens -= expanded_tokens
    _cut_tiles(tiles, tiled_tokens, first_token, first_position, CUTTING.tile_tokens, CUTTING)

    lane = tl.arange(0, _BLOCK)
    for done in range(0, query_len, _BLOCK):
        token = first_token + done + lane
        mask = done + lane < query_len
        tl.store(batch.positions + token, tl.maximum(first_position + done + lane, -1), mask)
        tl.store(batch.request_ids + token, request, mask)
        tl.store(slots + token, tl.load(host_slots + token, mask), mask)
        if expansion is not None:
            tl.store(expansion.is_absorbed + token, _of_this_request(expanded_tokens) == 0, mask)

    own_pages = tl.minimum(tl.cdiv(context_len, CUTTING.page_size), num_pages)
    for done in range(0, own_pages, _BLOCK):
        mask = done + lane < own_pages
        page = tl.load(host_pages + request.to(tl.int64) * host_row_stride + done + lane, mask)
        tl.store(row_ptr(batch.page_table, request) + done + lane, page, mask)

    first_share = _claim_rows(shares, split_tokens * share_counts)
    first_merge = _claim_rows(merges, split_tokens)
    per_token = _of_this_request(share_counts)
    num_shares = _of_this_request(split_tokens) * per_token
    for done in range(0, num_shares, _BLOCK):
        share = done + lane
        mask = share < num_shares
        offset = share // per_token
        key_start, key_end = _key_range(first_position + offset, 1, CUTTING)
        key_start += share % per_token * keys_per_share
        key_end = tl.minimum(key_start + keys_per_share, key_end)
        _store_items(shares, first_share + share, mask, first_token + offset, 1, key_start, key_end)
        entry = merges.rows + (first_merge + offset) * MERGE_COLUMNS
        is_first = mask & (share % per_token == 0)
        tl.store(entry + TOKEN, first_token + offset, is_first)
        tl.store(entry + FIRST_ITEM, first_share + share, is_first)
        tl.store(entry + NUM_ITEMS, per_token, is_first)
