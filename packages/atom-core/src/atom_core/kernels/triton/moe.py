"""Fused MoE. A pair is a token with one of its choices. Experts stay where they are, behind a table of addresses."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.errors import UnsupportedError
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.kernels.triton.common import at, at_least, at_most, blocks, dot, load, padded, store, view
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.matmul import bias_tile, factor_dtype, form, input_tile, parts, triton_dtype, weight_tile

_FIELDS = tl.constexpr(5)


class TritonExperts(ExpertTable):
    def __init__(self, experts: Sequence[Expert], expert_map: Tensor) -> None:
        self.experts = experts
        self.expert_map = expert_map
        for alike in ([part for one in experts for part in one[:2]], [one.down for one in experts]):
            if len(set(map(_layout, alike))) > 1:
                raise UnsupportedError("On a GPU, the experts of one layer must all be stored in one format.")
        entries = [[_entry(part) for part in expert] for expert in experts]
        self.addresses = torch.tensor(entries, dtype=torch.int64, device=expert_map.device)
        self.aligned = all(entry[0] % 16 == 0 for expert in entries for entry in expert)


def _layout(matrix: Matrix) -> tuple[object, ...]:
    return form(matrix, 1), *(part.dtype if isinstance(part, Tensor) else part for part in parts(matrix)[:-1])


def _entry(matrix: Matrix) -> list[int]:
    return [*(part.data_ptr() for part in parts(matrix) if isinstance(part, Tensor)), matrix.first_row]


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    members: tl.tensor,
    counts: tl.tensor,
    ids: tl.tuple,
    expert_map: tl.tensor,
    pairs: tl.tensor,
    known: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        chosen = tl.load(at(ids, pair // CHOSEN) + pair % CHOSEN, pair < pairs, other=-1)
        own = (tl.load(expert_map + chosen, (chosen >= 0) & (chosen < known), other=-1) == expert).to(tl.int32)
        tl.store(members + expert * pairs + count + tl.cumsum(own, 0) - 1, pair, own > 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit
def _find_tile(
    members: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    ALL: tl.constexpr,
    TOKENS: tl.constexpr,
) -> Any:
    """This program's expert, which is past the last if it has no work, and its pairs."""
    index = tl.arange(0, ALL)
    tiles = tl.cdiv(tl.load(counts + index, index < EXPERTS, other=0), TOKENS)
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    place = ((tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS))[None, :]
    real = place < tl.load(counts + expert, expert < EXPERTS, other=0)
    return expert, tl.load(members + expert * pairs + place, real, other=0), real


@triton.jit
def _matrix_at(entry: tl.tensor, like: tl.tuple, ALIGNED: tl.constexpr) -> Any:
    weight = tl.load(entry).to(like[0].dtype)
    if ALIGNED:
        weight = tl.multiple_of(weight, 16)
    scales = tl.load(entry + 1).to(like[2].dtype)
    zeros = tl.load(entry + 2).to(like[4].dtype)
    return (
        weight,
        like[1],
        scales,
        like[3],
        zeros,
        like[5],
        tl.load(entry + 3).to(like[6].dtype),
        tl.load(entry + 4).to(tl.int32),
    )


@triton.jit(do_not_specialize=["pairs"])
def _multiply(
    out: tl.tuple,
    x: tl.tuple,
    like: tl.tuple,
    activation: tl.tuple,
    addresses: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    CHOSEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ALL: tl.constexpr,
    ALIGNED: tl.constexpr,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With an activation, gate and up from tokens. Without, down from pairs."""
    expert, pair, real = _find_tile(members, counts, pairs, EXPERTS, ALL, TOKENS)
    if expert < EXPERTS:
        row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
        entry = addresses + expert * 3 * _FIELDS
        matrix = _matrix_at(entry + (2 if activation is None else 1) * _FIELDS, like, ALIGNED)
        total = bias_tile(matrix, row, row < OUTPUTS, FORM, TOKENS)
        if activation is not None:
            gate = _matrix_at(entry, like, ALIGNED)
            opening = bias_tile(gate, row, row < OUTPUTS, FORM, TOKENS)
        for first in range(0, FORM[1], DEPTH):
            inputs = input_tile(at(x, pair // CHOSEN), real, first, FORM, DEPTH)
            total = dot(weight_tile(matrix, row, row < OUTPUTS, first, FORM, DEPTH), inputs, total, DTYPE)
            if activation is not None:
                opening = dot(weight_tile(gate, row, row < OUTPUTS, first, FORM, DEPTH), inputs, opening, DTYPE)
        if activation is not None:
            alpha, limit, offset = activation
            opening = at_most(opening, limit)
            total = opening * tl.sigmoid(alpha * opening) * (at_least(at_most(total, limit), -limit) + offset)
        store(at(out, pair) + row, total, real & (row < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    out: tl.tuple,
    shared: tl.tuple,
    results: tl.tuple,
    ids: tl.tuple,
    weights: tl.tuple,
    expert_map: tl.tensor,
    tokens: tl.tensor,
    known: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (token < tokens) & (column < WIDTH)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.static_range(CHOSEN):
        chosen = tl.load(at(ids, token) + choice, token < tokens, other=-1)
        here = tl.load(expert_map + chosen, (chosen >= 0) & (chosen < known), other=-1) >= 0
        total += load(at(results, token * CHOSEN + choice) + column, mask & here) * load(
            at(weights, token) + choice, here
        )
    if shared is not None:
        total += load(at(shared, token) + column, mask)
    store(at(out, token) + column, total, mask)


def moe(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    table: TritonExperts,
    activation: Activation,
    shared: Tensor | None,
) -> None:
    tokens, chosen = ids.shape
    pairs = ids.numel()
    count = len(table.experts)
    known = len(table.expert_map)
    results = launch.scratch("expert results", pairs, x.shape[1], dtype=x.dtype)
    if count and pairs:
        members = launch.scratch("members", count, pairs, dtype=torch.int32)
        counts = launch.scratch("counts", count, dtype=torch.int32)
        launch(_sort, (count,), members, counts, view(ids), table.expert_map, pairs, known, chosen, 1024)

        def multiply(to: Tensor, source: Tensor, like: Matrix, gating: tuple[float, ...] | None) -> None:
            dtype = factor_dtype(source, like)
            tile = launch.tile("experts of few" if pairs <= 16 * known else "experts", dtype)
            depth = min(tile.depth, padded(source.shape[1], 32))
            grid = min(count, pairs) + pairs // tile.rows, blocks(to.shape[1], tile.columns)
            work = table.addresses, members, counts, pairs, chosen if gating else 1, to.shape[1], count, padded(count)
            sizes = table.aligned, form(like, depth), triton_dtype(dtype), tile.rows, tile.columns, depth
            launch(_multiply, grid, view(to), view(source), parts(like), gating, *work, *sizes, tile=tile)

        _, up, down = table.experts[0]
        activated = launch.scratch("activated", pairs, len(up.weight), dtype=x.dtype)
        multiply(activated, x, up, tuple(map(float, (activation.alpha, activation.limit, activation.up_offset))))
        multiply(results, activated, down, None)

    columns = min(padded(x.shape[1]), 1024)
    grid = blocks(tokens, 1024 // columns), blocks(x.shape[1], columns)
    views = view(out), None if shared is None else view(shared), view(results), view(ids), view(weights)
    launch(_mix, grid, *views, table.expert_map, tokens, known, chosen, x.shape[1], 1024 // columns, columns)
