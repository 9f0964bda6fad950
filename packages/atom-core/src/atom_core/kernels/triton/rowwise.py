"""Ops on each row of [tokens, heads, width]: norms, gates, RoPE and cache writes."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.triton.common import at, at2, at_least, at_most, blocks, load, padded, store, view
from atom_core.kernels.triton.launching import Launcher

_ELEMENTS = 2048


def _headed(x: Tensor) -> tuple[Any, ...]:
    return view(x if x.ndim == 3 else x[:, None])


def _over_rows(launch: Launcher, kernel: Any, x: Tensor, width: int, *arguments: object, whole: bool = False) -> None:
    columns = padded(width) if whole else min(padded(width), _ELEMENTS)
    heads = x.shape[1] if x.ndim == 3 else 1
    rows = max(1, _ELEMENTS // columns)
    grid = blocks(len(x) * heads, rows), blocks(width, columns)
    launch(kernel, grid, *arguments, len(x) * heads, heads, width, rows, columns, warps=8 if columns > _ELEMENTS else 4)


@triton.jit
def _tile(count: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row // HEADS, row % HEADS, column, (row < count) & (column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _norm(
    out: tl.tuple,
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    x_scale: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column, mask = _tile(count, HEADS, WIDTH, ROWS, COLUMNS)
    value = load(at2(x, token, head) + column, mask)
    if residual is not None:
        value = value * x_scale + load(at2(residual, token, head) + column, mask)
        store(at2(residual, token, head) + column, value, mask)
    if bias is not None:
        value = tl.where(mask, value - tl.sum(value, 1, keep_dims=True) / WIDTH, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + epsilon)
    value *= load(weight + column, column < WIDTH)
    if bias is not None:
        value += load(bias + column, column < WIDTH)
    store(at2(out, token, head) + column, value, mask)


def norm(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None = None,
    x_scale: float = 1.0,
) -> None:
    """With a bias it is a layer norm."""
    views = _headed(out), _headed(x), None if residual is None else _headed(residual)
    _over_rows(launch, _norm, x, x.shape[-1], *views, weight, bias, float(epsilon), float(x_scale), whole=True)


@triton.jit(do_not_specialize=["count"])
def _gated_silu(
    out: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    limit: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column, mask = _tile(count, HEADS, WIDTH, ROWS, COLUMNS)
    opening = at_most(load(at2(gate, token, head) + column, mask), limit)
    value = at_least(at_most(load(at2(up, token, head) + column, mask), limit), -limit)
    store(at2(out, token, head) + column, opening * tl.sigmoid(opening) * value, mask)


def gated_silu(launch: Launcher, out: Tensor, gate: Tensor, up: Tensor, limit: float) -> None:
    _over_rows(launch, _gated_silu, out, out.shape[-1], *map(_headed, (out, gate, up)), float(limit))


@triton.jit(do_not_specialize=["count"])
def _sigmoid_gate(
    x: tl.tuple,
    gate: tl.tuple,
    STEP: tl.constexpr,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column, mask = _tile(count, HEADS, WIDTH, ROWS, COLUMNS)
    place = at2(x, token, head) + column
    store(place, load(place, mask) * tl.sigmoid(load(at2(gate, token, head) + column * STEP, mask)), mask)


def sigmoid_gate(launch: Launcher, x: Tensor, gate: Tensor) -> None:
    _over_rows(launch, _sigmoid_gate, x, x.shape[-1], _headed(x), _headed(gate), int(gate.shape[-1] > 1))


@triton.jit(do_not_specialize=["count"])
def _rope(
    x: tl.tuple,
    angles: tl.tuple,
    INTERLEAVED: tl.constexpr,
    count: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, pair, mask = _tile(count, HEADS, PAIRS, ROWS, COLUMNS)
    cosine = load(at(angles, token) + pair, mask)
    sine = load(at(angles, token) + angles[2] + pair, mask)
    first = at2(x, token, head) + (2 * pair if INTERLEAVED else pair)
    second = first + (1 if INTERLEAVED else PAIRS)
    real = load(first, mask)
    imaginary = load(second, mask)
    store(first, real * cosine - imaginary * sine, mask)
    store(second, imaginary * cosine + real * sine, mask)


def rope(launch: Launcher, x: Tensor, angles: Tensor, interleaved: bool) -> None:
    _over_rows(launch, _rope, x, angles.shape[-1], view(x), view(angles), interleaved)


@triton.jit(do_not_specialize=["count"])
def _write_cache(
    cache: tl.tuple,
    rows: tl.tuple,
    slots: tl.tensor,
    capacity: tl.tensor,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column, mask = _tile(count, HEADS, WIDTH, ROWS, COLUMNS)
    slot = tl.load(slots + token, token * HEADS < count, other=-1)
    mask &= (slot >= 0) & (slot < capacity) & ((slot + 1) % RATIO == 0)
    place = at2(cache, slot // PAGE, slot % PAGE // RATIO) + head.to(tl.int64) * cache[3] + column
    store(place, load(at2(rows, token, head) + column, mask), mask)


def write_cache(launch: Launcher, cache: Tensor, rows: Tensor, slots: Tensor, page_size: int) -> None:
    sizes = len(cache) * page_size, page_size, page_size // cache.shape[1]
    _over_rows(launch, _write_cache, rows, rows.shape[-1], view(cache), view(rows), slots, *sizes)
