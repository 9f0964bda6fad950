"""Ops on each row of [num_tokens, num_heads, dim]: norms, gates, RoPE and cache writes.

A row is one head of one token. Every kernel's grid is (blocks of rows, blocks of channels).
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.moe import Activation
from atom_core.kernels.triton.activation import ActivationArguments, activate, arguments_of
from atom_core.kernels.triton.common import cdiv, load_float, next_power_of_2, store_float
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.small_floats import as_codes, store_cached
from atom_core.kernels.triton.views import CacheView, HeadView, RowView, cache_ptr, head_ptr, row_ptr, view

_TILE_ELEMENTS = 2048


class RowTiling(NamedTuple):
    """How the rows are cut into tiles. It is compiled into each kernel, as its TILING."""

    num_heads: int
    dim: int
    block_rows: int
    block_dim: int


def _head_view(x: Tensor) -> HeadView:
    """[num_tokens, dim] counts as one head."""
    return view(HeadView, x) if x.ndim == 3 else HeadView(*view(RowView, x), 0)


@functools.cache
def _tiling(num_heads: int, dim: int, whole_rows: bool) -> RowTiling:
    block_dim = next_power_of_2(dim) if whole_rows else min(next_power_of_2(dim), _TILE_ELEMENTS)
    return RowTiling(num_heads, dim, block_rows=max(1, _TILE_ELEMENTS // block_dim), block_dim=block_dim)


def _over_rows(
    launch: Launcher, kernel: Any, like: Tensor, dim: int, whole_rows: bool = False, **arguments: Any
) -> None:
    """Launch over `dim` channels of the rows of `like`. The kernel also gets `num_rows` and TILING."""
    shape = like.shape
    tiling = _tiling(shape[1] if len(shape) == 3 else 1, dim, whole_rows)
    num_rows = shape[0] * tiling.num_heads
    launch(
        kernel,
        grid=(cdiv(num_rows, tiling.block_rows), cdiv(dim, tiling.block_dim)),
        num_warps=8 if tiling.block_dim > _TILE_ELEMENTS else 4,
        num_rows=num_rows,
        TILING=tiling,
        **arguments,
    )


@triton.jit
def _this_tile(num_rows: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """token and head [block_rows, 1], channel [1, block_dim], and their mask."""
    row = (tl.program_id(0) * TILING.block_rows + tl.arange(0, TILING.block_rows))[:, None]
    channel = (tl.program_id(1) * TILING.block_dim + tl.arange(0, TILING.block_dim))[None, :]
    token = row // TILING.num_heads
    head = row % TILING.num_heads
    mask = (row < num_rows) & (channel < TILING.dim)
    return token, head, channel, mask


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    out: HeadView,
    x: HeadView,
    residual: HeadView | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    epsilon: tl.tensor,
    x_scale: tl.tensor,
    num_rows: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """An RMS norm, or with a bias a layer norm. A tile holds whole rows."""
    token, head, channel, mask = _this_tile(num_rows, TILING)
    value = load_float(head_ptr(x, token, head) + channel, mask)
    if residual is not None:
        value = value * x_scale + load_float(head_ptr(residual, token, head) + channel, mask)
        store_float(head_ptr(residual, token, head) + channel, value, mask)
    if bias is not None:
        mean = tl.sum(value, axis=1, keep_dims=True) / TILING.dim
        value = tl.where(mask, value - mean, 0.0)
    mean_square = tl.sum(value * value, axis=1, keep_dims=True) / TILING.dim
    value *= tl.rsqrt(mean_square + epsilon)
    value *= load_float(weight + channel, channel < TILING.dim)
    if bias is not None:
        value += load_float(bias + channel, channel < TILING.dim)
    store_float(head_ptr(out, token, head) + channel, value, mask)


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
    """`Kernels.rms_norm`, or with a bias `Kernels.layer_norm`."""
    _over_rows(
        launch,
        _norm,
        like=x,
        dim=x.shape[-1],
        whole_rows=True,
        out=_head_view(out),
        x=_head_view(x),
        residual=None if residual is None else _head_view(residual),
        weight=weight,
        bias=bias,
        epsilon=float(epsilon),
        x_scale=float(x_scale),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _gated_activation(
    out: HeadView,
    gate: HeadView,
    up: HeadView,
    activation: ActivationArguments,
    num_rows: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Elementwise, so `out` may be either input."""
    token, head, channel, mask = _this_tile(num_rows, TILING)
    gate_value = load_float(head_ptr(gate, token, head) + channel, mask)
    up_value = load_float(head_ptr(up, token, head) + channel, mask)
    store_float(head_ptr(out, token, head) + channel, activate(gate_value, up_value, activation), mask)


def gated_activation(launch: Launcher, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
    """`Kernels.gated_activation`."""
    _over_rows(
        launch,
        _gated_activation,
        like=out,
        dim=out.shape[-1],
        out=_head_view(out),
        gate=_head_view(gate),
        up=_head_view(up),
        activation=arguments_of(activation),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _sigmoid_gate(
    x: HeadView, gate: HeadView, num_rows: tl.tensor, GATE_STRIDE: tl.constexpr, TILING: tl.constexpr
) -> None:
    """GATE_STRIDE is 0 where one gate serves a whole row, and otherwise 1."""
    token, head, channel, mask = _this_tile(num_rows, TILING)
    x_ptrs = head_ptr(x, token, head) + channel
    value = load_float(x_ptrs, mask)
    gate_value = load_float(head_ptr(gate, token, head) + channel * GATE_STRIDE, mask)
    store_float(x_ptrs, value * tl.sigmoid(gate_value), mask)


def sigmoid_gate(launch: Launcher, x: Tensor, gate: Tensor) -> None:
    """`Kernels.sigmoid_gate`."""
    _over_rows(
        launch,
        _sigmoid_gate,
        like=x,
        dim=x.shape[-1],
        x=_head_view(x),
        gate=_head_view(gate),
        GATE_STRIDE=int(gate.shape[-1] > 1),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _rope(
    x: HeadView,
    cosines: RowView,
    sine_offset: tl.tensor,
    num_rows: tl.tensor,
    INTERLEAVED: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """The tile's channels count pairs. A token's sines lie `sine_offset` after its cosines."""
    token, head, pair, mask = _this_tile(num_rows, TILING)
    cos = load_float(row_ptr(cosines, token) + pair, mask)
    sin = load_float(row_ptr(cosines, token) + sine_offset + pair, mask)
    x1_ptrs = head_ptr(x, token, head) + (2 * pair if INTERLEAVED else pair)
    x2_ptrs = x1_ptrs + (1 if INTERLEAVED else TILING.dim)
    x1 = load_float(x1_ptrs, mask)
    x2 = load_float(x2_ptrs, mask)
    store_float(x1_ptrs, x1 * cos - x2 * sin, mask)
    store_float(x2_ptrs, x2 * cos + x1 * sin, mask)


def rope(launch: Launcher, x: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """`Kernels.rope`."""
    _over_rows(
        launch,
        _rope,
        like=x,
        dim=cos_sin.shape[-1],
        x=view(HeadView, x),
        cosines=view(RowView, cos_sin[:, 0]),
        sine_offset=cos_sin.stride(1),
        INTERLEAVED=interleaved,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _write_cache(
    cache: CacheView,
    rows: HeadView,
    slots: tl.tensor,
    num_slots: tl.tensor,
    num_rows: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_ROW: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Skips a slot that is outside the cache, and in a compressed cache one that does not end a block."""
    token, head, channel, mask = _this_tile(num_rows, TILING)
    slot = tl.load(slots + token, token * TILING.num_heads < num_rows, other=-1)
    mask &= (slot >= 0) & (slot < num_slots) & ((slot + 1) % TOKENS_PER_ROW == 0)
    page = slot // PAGE_SIZE
    row_in_page = slot % PAGE_SIZE // TOKENS_PER_ROW
    cache_ptrs = cache_ptr(cache, page, row_in_page) + head.to(tl.int64) * cache.head_stride + channel
    store_cached(cache_ptrs, load_float(head_ptr(rows, token, head) + channel, mask), mask)


def write_cache(launch: Launcher, cache: Tensor, rows: Tensor, slots: Tensor, page_size: int) -> None:
    """`Kernels.write_cache`."""
    _over_rows(
        launch,
        _write_cache,
        like=rows,
        dim=rows.shape[-1],
        cache=view(CacheView, as_codes(cache)),
        rows=view(HeadView, rows),
        slots=slots,
        num_slots=len(cache) * page_size,
        PAGE_SIZE=page_size,
        TOKENS_PER_ROW=page_size // cache.shape[1],
    )
