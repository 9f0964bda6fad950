"""Hyper-connections."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.interface import HyperConnectionWeights
from atom_core.kernels.triton.common import at, at2, blocks, load, padded, store, view
from atom_core.kernels.triton.launching import Launcher

_COLUMNS = 1024


@triton.jit
def _logits(
    logits: tl.tensor, base: tl.tensor, scale: tl.tensor, norm: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> Any:
    return load(logits + index, mask) * norm * tl.load(scale).to(tl.float32) + load(base + index, mask)


@triton.jit
def _read(
    out: tl.tuple,
    mixing: tl.tuple,
    streams: tl.tuple,
    logits: tl.tuple,
    base: tl.tensor,
    scales: tl.tensor,
    norm_epsilon: tl.tensor,
    epsilon: tl.tensor,
    ROUNDS: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    lane = tl.arange(0, LANES)[:, None]
    squares = tl.zeros((LANES, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        value = load(at2(streams, token, lane) + column, (lane < N) & (column < WIDTH))
        squares += value * value
    norm = tl.rsqrt(tl.sum(squares) / (N * WIDTH) + norm_epsilon)
    own = at(logits, token)
    shares = tl.sigmoid(_logits(own, base, scales, norm, lane, lane < N)) + epsilon
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        value = load(at2(streams, token, lane) + column, (lane < N) & (column < WIDTH))
        store(at(out, token) + column, tl.sum(value * shares, 0, keep_dims=True), column < WIDTH)
    if mixing is not None:
        store(
            at(mixing, token) + lane, 2 * tl.sigmoid(_logits(own, base, scales + 1, norm, N + lane, lane < N)), lane < N
        )
        other = tl.arange(0, LANES)[None, :]
        index = N + lane * N + other
        mask = (lane < N) & (other < N)
        matrix = tl.where(other < N, _logits(own, base, scales + 2, norm, N + index, mask), float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = tl.where(mask, matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        for _ in range(ROUNDS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
            matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        store(at(mixing, token) + index, matrix, mask)


def read(
    launch: Launcher,
    out: Tensor,
    mixing: Tensor | None,
    streams: Tensor,
    logits: Tensor,
    weights: HyperConnectionWeights,
) -> None:
    tokens, lanes, width = streams.shape
    views = view(out), None if mixing is None else view(mixing), view(streams), view(logits)
    launch(_read, (tokens,), *views, *weights, lanes, width, padded(lanes), min(padded(width), _COLUMNS), warps=8)


@triton.jit
def _update(
    streams: tl.tuple,
    update: tl.tuple,
    mixing: tl.tuple,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    lane = tl.arange(0, LANES)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = load(at(mixing, token) + lane, lane < N) * load(at(update, token) + column, column < WIDTH)
    for source in tl.static_range(N):
        share = load(at(mixing, token) + (source + 1) * N + lane, lane < N)
        total += share * load(at(streams, token) + source * streams[2] + column, column < WIDTH)
    tl.debug_barrier()
    store(at2(streams, token, lane) + column, total, (lane < N) & (column < WIDTH))


def update(launch: Launcher, streams: Tensor, addition: Tensor, mixing: Tensor) -> None:
    tokens, lanes, width = streams.shape
    columns = min(padded(streams.shape[2]), _COLUMNS)
    views = map(view, (streams, addition, mixing))
    launch(_update, (tokens, blocks(width, columns)), *views, lanes, width, padded(lanes), columns)
