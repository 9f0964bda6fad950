"""The indexer, and the compressor's pooling."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.triton.common import (
    UNRANKED,
    at,
    at2,
    at_least,
    blocks,
    cached_row,
    dot,
    is_finite,
    load,
    nan_unless_finite,
    padded,
    store,
    view,
)
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.plan import TritonPlan

_MOST_SCORES = 1 << 26


@triton.jit
def _score(
    scores: tl.tuple,
    queries: tl.tuple,
    weights: tl.tuple,
    cache: tl.tuple,
    positions: tl.tensor,
    requests: tl.tensor,
    tables: tl.tuple,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.arange(0, HEADS)[None, :]
    channel = tl.arange(0, PADDED)
    end = (tl.load(positions + token) + 1) // RATIO
    table = at(tables, tl.load(requests + token))
    query = tl.load(
        at2(queries, token, head) + channel[:, None], (head < COUNT) & (channel < WIDTH)[:, None], other=0.0
    )
    weight = load(at(weights, token) + head, head < COUNT)
    for first in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        row = first + tl.arange(0, KEYS)
        place = cached_row(cache, table, row, row < end, PAGE)[:, None] + channel[None, :]
        key = tl.load(place, (row < end)[:, None] & (channel < WIDTH)[None, :], other=0.0)
        products = dot(key, query, tl.zeros((KEYS, HEADS), tl.float32), key.dtype)
        rectified = at_least(nan_unless_finite(products), 0.0)
        tl.store(at(scores, token) + row, tl.sum(rectified * weight, 1), row < end)


@triton.jit
def _ordered(scores: tl.tensor, row: tl.tensor, end: tl.tensor) -> Any:
    """Whole numbers of 32 bits that sort as the scores do."""
    score = load(scores + row, row < end)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(bits < 0, -1 - bits, bits + 2147483648)


@triton.jit
def _select(
    selected: tl.tuple,
    all_scores: tl.tuple,
    positions: tl.tensor,
    RATIO: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the lowest score that is kept, a byte at a time. Of the rows that tie with it, the first are kept."""
    token = tl.program_id(0)
    byte = tl.arange(0, 256)
    end = (tl.load(positions + token) + 1) // RATIO
    scores = at(all_scores, token)
    floor = tl.zeros((), tl.int64)
    ties = tl.minimum(end, MOST)
    unranked = 0
    if end > MOST:
        for first in range(0, end, BLOCK):
            row = first + tl.arange(0, BLOCK)
            unranked |= tl.max(tl.where(is_finite(load(scores + row, row < end)), 0, 1))
        for turn in range(4):
            shift = 24 - 8 * turn
            counts = tl.zeros((256,), tl.int32)
            for first in range(0, end, BLOCK):
                row = first + tl.arange(0, BLOCK)
                known = _ordered(scores, row, end) >> shift
                counts += tl.histogram((known & 255).to(tl.int32), 256, mask=(row < end) & (known >> 8 == floor))
            digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= ties).to(tl.int32)) - 1
            floor = floor * 256 + digit
            ties = ties - tl.sum(tl.where(byte > digit, counts, 0))
    taken = 0
    for first in range(0, tl.where(unranked > 0, 0, end), BLOCK):
        row = first + tl.arange(0, BLOCK)
        order = _ordered(scores, row, end)
        tied = ((order == floor) & (row < end)).to(tl.int32)
        kept = (((order > floor) & (row < end)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        tl.store(at(selected, token) + taken + tl.cumsum(kept, 0) - 1, row, kept > 0)
        taken = taken + tl.sum(kept)
        ties = ties - tl.sum(tied)
    for first in range(taken, MOST, BLOCK):
        place = first + tl.arange(0, BLOCK)
        tl.store(at(selected, token) + place, tl.where(unranked > 0, UNRANKED, -1), place < MOST)


def indexer_topk(
    launch: Launcher, selected: Tensor, queries: Tensor, weights: Tensor, keys: Tensor, plan: TritonPlan
) -> None:
    tokens, heads, width = queries.shape
    page = keys.shape[1]
    tile = launch.tile("indexer", keys.dtype)
    ratio = plan.page_size // page
    longest = max(1, plan.table.shape[1] * page)
    each = max(16, _MOST_SCORES // longest // 16 * 16)
    for first in range(0, tokens, each):
        own = slice(first, first + each)
        count = min(each, tokens - first)
        scores = view(launch.scratch("scores", count, longest))
        places = plan.positions[own], plan.requests[own], view(plan.table)
        sizes = page, ratio, heads, width, padded(heads, 16), padded(width, 16), tile.columns
        grid = count, blocks(2 * launch.target.units, count)
        launch(_score, grid, scores, view(queries[own]), view(weights[own]), view(keys), *places, *sizes, tile=tile)
        launch(_select, (count,), view(selected[own]), scores, places[0], ratio, selected.shape[1], 2048, warps=8)


@triton.jit
def _pool(
    out: tl.tuple,
    values: tl.tuple,
    gates: tl.tuple,
    bias: tl.tuple,
    positions: tl.tensor,
    requests: tl.tensor,
    tables: tl.tuple,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    seen = tl.load(positions + token) + 1
    pooled = tl.zeros((COLUMNS,), tl.float32)
    if (seen > 0) & (seen % RATIO == 0):
        place = tl.arange(0, ROWS)[:, None]
        table = at(tables, tl.load(requests + token))
        row = seen - RUNS * RATIO + place
        channel = place // RATIO * WIDTH + column[None, :]
        held = (row >= 0) & (row < seen)
        mask = held & (column < WIDTH)[None, :]
        scores = load(cached_row(gates, table, row, held, PAGE) + channel, mask) + load(
            at(bias, place % RATIO) + channel, mask
        )
        scores = tl.where(held, nan_unless_finite(scores), float("-inf"))
        weights = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
        pooled = tl.sum(weights * load(cached_row(values, table, row, held, PAGE) + channel, mask), 0) / tl.sum(
            weights, 0
        )
    store(at(out, token) + column, pooled, column < WIDTH)


def compress_tokens(
    launch: Launcher, out: Tensor, values: Tensor, gates: Tensor, bias: Tensor, plan: TritonPlan
) -> None:
    tokens, width = out.shape
    runs = bias.shape[1] // out.shape[1]
    rows = padded(runs * len(bias))
    columns = min(padded(width), max(16, 2048 // rows))
    sources = *map(view, (out, values, gates, bias)), plan.positions, plan.requests, view(plan.table)
    launch(_pool, (tokens, blocks(width, columns)), *sources, plan.page_size, len(bias), runs, width, rows, columns)
