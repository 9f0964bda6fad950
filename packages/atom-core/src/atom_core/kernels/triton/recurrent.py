"""The gated delta net. A program keeps a strip of one head's memory in registers while a run of tokens goes by."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.interface import DeltaGates
from atom_core.kernels.triton.common import at2, blocks, load, padded, softplus, store, view
from atom_core.kernels.triton.launching import Launcher


@triton.jit
def _run(runs: tl.tensor, index: tl.tensor, most: tl.tensor) -> Any:
    entry = runs + 4 * index
    real = index < most
    count = tl.load(entry + 1, real, other=0).to(tl.int32)
    return tl.load(entry, real, other=0), count, tl.load(entry + 2, real, other=0), tl.load(entry + 3, real, other=0)


@triton.jit
def _input(
    x: tl.tuple,
    history: tl.tuple,
    first: tl.tensor,
    source: tl.tensor,
    time: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    TAPS: tl.constexpr,
) -> Any:
    """Before the run's first token, that is the history."""
    earlier = at2(history, source, time + TAPS - 1) + head * history[3] + column
    return load(at2(x, first + time, head) + column, mask & (time >= 0)) + load(
        earlier, mask & (time < 0) & (source >= 0)
    )


@triton.jit(do_not_specialize=["most"])
def _convolve(
    x: tl.tuple,
    taps: tl.tuple,
    history: tl.tuple,
    runs: tl.tensor,
    most: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    head = tl.program_id(1)
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    kept = tl.arange(0, KEPT)[:, None]
    first, count, source, target = _run(runs, index, most)
    while count > 0:
        keeping = (kept < TAPS - 1) & (column < WIDTH)
        last = _input(x, history, first, source, count - (TAPS - 1) + kept, head, column, keeping, TAPS)
        # From the end, since it works in place and each token reads those before it.
        for done in range(0, count, TOKENS):
            time = (count - done - TOKENS + tl.arange(0, TOKENS))[:, None]
            mask = (time >= 0) & (column < WIDTH)
            total = tl.zeros((TOKENS, COLUMNS), tl.float32)
            for tap in tl.static_range(TAPS):
                weight = load(taps[0] + tap * taps[1] + head * taps[2] + column, column < WIDTH)
                total += weight * _input(x, history, first, source, time + tap - (TAPS - 1), head, column, mask, TAPS)
            tl.debug_barrier()
            store(at2(x, first + time, head) + column, total * tl.sigmoid(total), mask)
        tl.store(at2(history, target, kept) + head * history[3] + column, last, keeping & (target >= 0))
        index += tl.num_programs(0)
        first, count, source, target = _run(runs, index, most)


def causal_conv(launch: Launcher, x: Tensor, taps: Tensor, history: Tensor, runs: Tensor) -> None:
    tokens, heads, width = x.shape
    most = min(len(x), len(runs))
    columns = min(padded(width), 64)
    grid = min(tokens, blocks(launch.target.units, heads)), heads, blocks(width, columns)
    sizes = len(taps), width, padded(len(taps) - 1), 16, columns
    launch(_convolve, grid, view(x), view(taps.contiguous()), view(history), runs, most, *sizes)


@triton.jit
def _unit(rows: tl.tuple, token: tl.tensor, head: tl.tensor, DEPTH: tl.constexpr, PADDED: tl.constexpr) -> Any:
    channel = tl.arange(0, PADDED)
    row = load(at2(rows, token, head) + channel, channel < DEPTH)
    return (row * tl.rsqrt(tl.sum(row * row) + 1e-6))[:, None]


@triton.jit(do_not_specialize=["most"])
def _recur(
    out: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    betas: tl.tuple,
    steps: tl.tuple,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    memory: tl.tuple,
    runs: tl.tensor,
    most: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    key_head = head // GROUP
    member = head % GROUP
    channel = tl.arange(0, PADDED)[:, None]
    strip = channel * memory[3] + column[None, :]
    mask = (channel < DEPTH) & (column < WIDTH)[None, :]
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    bias = tl.load(step_bias + head).to(tl.float32)
    first, count, source, target = _run(runs, index, most)
    while count > 0:
        state = load(at2(memory, source, head) + strip, mask & (source >= 0))
        for time in range(count):
            token = first + time
            state *= tl.exp(-rate * softplus(tl.load(at2(steps, token, key_head) + member).to(tl.float32) + bias))
            beta = tl.sigmoid(tl.load(at2(betas, token, key_head) + member).to(tl.float32))
            key = _unit(keys, token, key_head, DEPTH, PADDED)
            value = load(at2(values, token, key_head) + member * values[3] + column, column < WIDTH)
            state += key * ((value - tl.sum(state * key, 0)) * beta)[None, :]
            answer = tl.sum(state * _unit(queries, token, key_head, DEPTH, PADDED), 0) * scale
            store(at2(out, token, head) + column, answer, column < WIDTH)
        tl.store(at2(memory, target, head) + strip, state, mask & (target >= 0))
        index += tl.num_programs(0)
        first, count, source, target = _run(runs, index, most)


def delta_rule(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: DeltaGates,
    memory: Tensor,
    runs: Tensor,
) -> None:
    tokens, heads, width = out.shape
    depth = keys.shape[2]
    columns = 32
    grid = min(tokens, blocks(2 * launch.target.units, heads)), heads, blocks(width, columns)
    views = map(view, (out, queries, keys, values, gates.betas, gates.time_steps))
    work = gates.a_log, gates.dt_bias, view(memory), runs, min(tokens, len(runs)), depth**-0.5
    launch(_recur, grid, *views, *work, values.shape[2], depth, width, padded(depth), columns)
