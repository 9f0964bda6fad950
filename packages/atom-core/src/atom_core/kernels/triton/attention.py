"""Attention through an online softmax. One persistent kernel serves paged, latent, sparse and unmasked attention."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from atom_core.kernels.triton.common import (
    UNRANKED,
    at,
    at2,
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
from atom_core.kernels.triton.plan import Heads, TritonPlan

_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _channels(rows: tl.tensor, real: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> Any:
    channel = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + FIRST + channel, real[:, None] & (channel < WIDTH), other=0.0)


@triton.jit
def _begin(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS,), _NEVER, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def _take(total: tl.tensor, peak: tl.tensor, mass: tl.tensor, scores: tl.tensor, values: tl.tensor) -> Any:
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = tl.where(new_peak == _NEVER, 0.0, new_peak)
    weights = tl.exp(scores - shift[:, None])
    fade = tl.exp(peak - shift)
    return dot(weights, values, total * fade[:, None], values.dtype), new_peak, mass * fade + tl.sum(weights, 1)


@triton.jit
def _finish(
    rows: tl.tensor,
    real: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if sinks is not None:
        mass += tl.exp(load(sinks + head, real) - peak)
    channel = tl.arange(0, total.shape[1])[None, :]
    result = total * tl.where(mass == 0, 0.0, 1 / mass)[:, None]
    store(rows[:, None] + channel, result, real[:, None] & (channel < WIDTH))


@triton.jit
def _attend(
    out: tl.tuple,
    logs: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    sinks: tl.tensor,
    selected: tl.tuple,
    scale: tl.tensor,
    items: tl.tensor,
    item_count: tl.tensor,
    places: tl.tuple,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTHS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """WIDTHS are of a key's two parts and of a value. With no `values`, they are the first part.

    With `logs`, each item writes a row of its own to be merged. With no `places`, every query sees every key.

    A hidden key has weight 0, but 0 times NaN is NaN. So where tokens share a tile and its result is not finite, a
    second pass starts over, and moves each value that is not finite into its score, which the mask does hide.
    """
    PASSES: tl.constexpr = 2 if TOKENS > 1 and places is not None else 1
    BLOCKS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head = tl.program_id(1) // BLOCKS
    lane = tl.arange(0, TOKENS * HEADS)
    in_group = tl.program_id(1) % BLOCKS * HEADS + lane % HEADS
    head = kv_head * GROUP + in_group
    for item in range(tl.program_id(0), tl.load(item_count), tl.num_programs(0)):
        first = tl.load(items + 4 * item)
        start = tl.load(items + 4 * item + 2)
        end = tl.load(items + 4 * item + 3)
        token = first + lane // HEADS
        real = (lane // HEADS < tl.load(items + 4 * item + 1)) & (in_group < GROUP)
        query = _channels(at2(queries, token, head), real, 0, WIDTHS[0], PADDED[0])
        if WIDTHS[1]:
            query_tail = _channels(at2(queries, token, head), real, WIDTHS[0], WIDTHS[1], PADDED[1])
        if places is not None:
            position = tl.load(places[0] + token, real, other=-1)
            table = at(places[2], tl.load(places[1] + first))
        total, peak, mass = _begin(TOKENS * HEADS, PADDED[2])
        for second_pass in tl.static_range(PASSES):
            if second_pass:
                settled = tl.min(is_finite(total).to(tl.int32)) > 0
                total = tl.where(settled, total, 0.0)
                peak = tl.where(settled, peak, _NEVER)
                mass = tl.where(settled, mass, 0.0)
                end = tl.where(settled, start, end)
            # Fetching ahead in the second pass would spill registers.
            for done in tl.range(start, end, KEYS, num_stages=1 if second_pass else None):
                row = done + tl.arange(0, KEYS)
                held = row < end
                if selected is not None:
                    row = tl.load(at(selected, first) + row, held, other=-1)
                    held = row >= 0
                visible = held[None, :]
                if places is None:
                    page = row * 0
                    offset = row
                else:
                    page = tl.load(table + row // PAGE, held, other=0)
                    offset = row % PAGE
                    if TOKENS > 1:
                        age = position[:, None] - row[None, :]
                        visible = visible & (age >= 0) & ((age < WINDOW) | (WINDOW == 0))
                rows = at2(keys, page, offset) + kv_head.to(tl.int64) * keys[3]
                key = _channels(rows, held, 0, WIDTHS[0], PADDED[0])
                scores = dot(query, tl.trans(key), tl.zeros((TOKENS * HEADS, KEYS), tl.float32), key.dtype)
                if WIDTHS[1]:
                    scores = dot(
                        query_tail, tl.trans(_channels(rows, held, WIDTHS[0], WIDTHS[1], PADDED[1])), scores, key.dtype
                    )
                if values is None:
                    value = key
                else:
                    value = _channels(
                        at2(values, page, offset) + kv_head.to(tl.int64) * values[3], held, 0, WIDTHS[2], PADDED[2]
                    )
                scores = nan_unless_finite(scores * scale)
                if second_pass:
                    finite = is_finite(value)
                    scores = tl.where(tl.min(finite.to(tl.int32), 1)[None, :] > 0, scores, float("nan"))
                    value = tl.where(finite, value, tl.zeros_like(value))
                scores = tl.where(visible, scores, _NEVER)
                if selected is not None:
                    scores = tl.where(row[None, :] == UNRANKED, float("nan"), scores)
                total, peak, mass = _take(total, peak, mass, scores, value)
        if logs is None:
            _finish(at2(out, token, head), real, total, peak, mass, sinks, head, WIDTHS[2])
        else:
            _finish(at2(out, token * 0 + item, head), real, total, peak, mass, None, head, WIDTHS[2])
            tl.store(at(logs, token * 0 + item) + head, peak + tl.log(mass), real)


@triton.jit
def _merge(
    out: tl.tuple,
    pieces: tl.tuple,
    logs: tl.tuple,
    sinks: tl.tensor,
    first_items: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    channel = tl.arange(0, PADDED)[None, None, :]
    end = tl.load(first_items + token + 1)
    total, peak, mass = _begin(HEADS, PADDED)
    for first in range(tl.load(first_items + token), end, ITEMS):
        item = (first + tl.arange(0, ITEMS))[None, :]
        real = (item < end) & (head < COUNT)[:, None]
        log = tl.load(at(logs, item) + head[:, None], real, other=_NEVER)
        new_peak = tl.maximum(peak, tl.max(log, 1))
        shift = tl.where(new_peak == _NEVER, 0.0, new_peak)
        weights = tl.exp(log - shift[:, None])
        fade = tl.exp(peak - shift)
        piece = load(at2(pieces, item, head[:, None])[:, :, None] + channel, real[:, :, None] & (channel < WIDTH))
        total = total * fade[:, None] + tl.sum(piece * weights[:, :, None], 1)
        peak = new_peak
        mass = mass * fade + tl.sum(weights, 1)
    _finish(at2(out, token, head), head < COUNT, total, peak, mass, sinks, head, WIDTH)


def _sizes(key_width: int, value_width: int, shared: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A wide key is read in two parts, since padding it to a power of two could double the work."""
    main = value_width if shared else key_width if key_width <= 128 else 1 << key_width.bit_length() - 1
    widths = main, key_width - main, value_width
    return widths, tuple(padded(width, 16) for width in widths)


def _tile_kind(widest: int, heads: Heads) -> str:
    if widest > 256:
        return "latent"
    return "wide prefill" if widest > 128 else "decode" if heads.tokens * heads.heads <= 16 else "prefill"


def paged(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None,
    plan: TritonPlan,
    scale: float,
    sinks: Tensor | None = None,
    selected: Tensor | None = None,
) -> None:
    """Without `values`, they are the keys' first channels."""
    tokens, heads, width = out.shape
    kv_heads = keys.shape[2]
    if not tokens:
        return
    shape = plan.in_decode if plan.decoding else plan.in_prefill
    widths, padding = _sizes(keys.shape[3], width, values is None)
    tile = launch.tile(_tile_kind(max(padding), shape), keys.dtype)
    target = view(out)
    logs = None
    if plan.decoding:
        target = view(launch.scratch("pieces", plan.most_items, heads, width))
        logs = view(launch.scratch("logs", plan.most_items, heads))
    grid = (
        min(plan.workers, plan.most_items) if plan.decoding else plan.most_items,
        kv_heads * blocks(heads // kv_heads, shape.num_heads),
    )
    sources = view(queries), view(keys), None if values is None else view(values), sinks
    work = plan.items, plan.item_count, (plan.positions, plan.requests, view(plan.table))
    sizes = plan.page_size, plan.window, heads // kv_heads, widths, padding, *shape, tile.columns
    chosen = None if selected is None else view(selected)
    launch(_attend, grid, target, logs, *sources, chosen, float(scale), *work, *sizes, tile=tile)
    if plan.decoding:
        each = max(1, 512 // padding[2])
        launch(
            _merge,
            (tokens, blocks(heads, each)),
            view(out),
            target,
            logs,
            sinks,
            plan.first_items,
            heads,
            width,
            padding[2],
            each,
            8,
        )


def unmasked(launch: Launcher, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
    if extra := -out.shape[2] % 16:  # rows of another width could not be read as vectors
        wider = out.new_empty(*out.shape[:2], out.shape[2] + extra)
        unmasked(launch, wider, pad(queries, (0, extra)), pad(keys, (0, extra)), pad(values, (0, extra)), scale)
        out.copy_(wider[..., :-extra])
        return
    tokens, heads, width = out.shape
    kv_heads = keys.shape[1]
    shape = Heads(launch.target.tiles["prefill"].rows, 1)
    first = torch.arange(0, tokens, shape.tokens, dtype=torch.int32, device=out.device)
    items = torch.stack([first, (tokens - first).clamp(max=shape.tokens), first * 0, first * 0 + len(keys)], dim=1)
    widths, padding = _sizes(keys.shape[2], width, False)
    tile = launch.tile(_tile_kind(max(padding), shape), keys.dtype)
    sources = view(queries), (keys, 0, *keys.stride()[:2]), (values, 0, *values.stride()[:2]), None, None, float(scale)
    sizes = 0, 0, heads // kv_heads, widths, padding, *shape, tile.columns
    work = items, first.new_full((1,), len(items)), None
    launch(_attend, (len(items), heads), view(out), None, *sources, *work, *sizes, tile=tile)


@triton.jit
def _read_shared(
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    query: tl.tensor,
    scale: tl.tensor,
    cache: tl.tuple,
    table: tl.tensor,
    chosen: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> Any:
    for done in range(start, end, KEYS):
        row = done + tl.arange(0, KEYS)
        held = row < end
        if chosen is not None:
            row = tl.load(chosen + row, held, other=-1)
            held = row >= 0
        key = _channels(cached_row(cache, table, row, held, PAGE), held, 0, WIDTH, query.shape[1])
        scores = dot(query, tl.trans(key), tl.zeros((query.shape[0], KEYS), tl.float32), key.dtype)
        scores = tl.where(held[None, :], nan_unless_finite(scores * scale), _NEVER)
        if chosen is not None:
            scores = tl.where(row[None, :] == UNRANKED, float("nan"), scores)
        total, peak, mass = _take(total, peak, mass, scores, key)
    return total, peak, mass


@triton.jit
def _attend_shared(
    out: tl.tuple,
    queries: tl.tuple,
    sinks: tl.tensor,
    selected: tl.tuple,
    scale: tl.tensor,
    positions: tl.tensor,
    requests: tl.tensor,
    recent: tl.tuple,
    recent_table: tl.tuple,
    older: tl.tuple,
    older_table: tl.tuple,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    OLDER_PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    SELECTS: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    seen = tl.load(positions + token) + 1
    request = tl.load(requests + token)
    query = _channels(at2(queries, token, head), head < COUNT, 0, WIDTH, PADDED)
    total, peak, mass = _begin(HEADS, PADDED)
    start = tl.maximum(seen - WINDOW, 0)
    table = at(recent_table, request)
    total, peak, mass = _read_shared(
        total, peak, mass, query, scale, recent, table, None, start, seen, PAGE, WIDTH, KEYS
    )
    if older is not None:
        table = at(older_table, request)
        end = tl.minimum(seen // RATIO, SELECTS)
        if selected is None:
            total, peak, mass = _read_shared(
                total, peak, mass, query, scale, older, table, None, 0, end, OLDER_PAGE, WIDTH, KEYS
            )
        else:
            total, peak, mass = _read_shared(
                total, peak, mass, query, scale, older, table, at(selected, token), 0, end, OLDER_PAGE, WIDTH, KEYS
            )
    _finish(at2(out, token, head), head < COUNT, total, peak, mass, sinks, head, WIDTH)


def shared_keys(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    recent: tuple[Tensor, TritonPlan],
    window: int,
    older: tuple[Tensor, TritonPlan] | None,
    selected: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> None:
    tokens, heads, width = out.shape
    rows, plan = recent
    tile = launch.tile("latent", out.dtype)
    others = (view(older[0]), view(older[1].table)) if older else (None, None)
    pages = (older[0].shape[1], older[1].page_size // older[0].shape[1]) if older else (1, 1)
    chosen, selects = (None, 2**30) if selected is None else (view(selected), selected.shape[1])
    sources = sinks, chosen, float(scale), plan.positions, plan.requests, view(rows), view(plan.table), *others
    sizes = window, plan.page_size, *pages, selects, heads, width, padded(width, 16), tile.rows, tile.columns
    launch(_attend_shared, (tokens, blocks(heads, tile.rows)), view(out), view(queries), *sources, *sizes, tile=tile)
