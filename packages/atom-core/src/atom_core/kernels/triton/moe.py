"""Fused MoE, as a grouped matmul. A pair is a token with one of its top_k choices.

`_sort` lists each expert's pairs. `_multiply` runs twice: for gate and up with the activation, and then for down.
`_mix` sums each token's results. Experts stay where they were loaded, behind a table of addresses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.errors import UnsupportedError
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.kernels.triton.activation import ActivationArguments, activate, arguments_of
from atom_core.kernels.triton.common import cdiv, load_float, next_power_of_2, store_float
from atom_core.kernels.triton.inputs import inputs_for, load_input_scales, load_input_tile
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import RowView, optional_view, row_ptr, view
from atom_core.kernels.triton.weights import (
    MatrixView,
    add_matmul,
    dot_dtype,
    load_bias_tile,
    matrix_view,
    triton_dtype,
    weight_layout,
)

FEW_PAIRS_PER_EXPERT = 16
_MIX_ELEMENTS = 1024


class _TableEntry(NamedTuple):
    """All that differs between the same matrix of two experts: four addresses, and `first_row`."""

    weight: int
    scales: int
    zeros: int
    bias: int
    first_row: int


_ENTRY_SIZE = tl.constexpr(len(_TableEntry._fields))
_WEIGHT = tl.constexpr(_TableEntry._fields.index("weight"))
_SCALES = tl.constexpr(_TableEntry._fields.index("scales"))
_ZEROS = tl.constexpr(_TableEntry._fields.index("zeros"))
_BIAS = tl.constexpr(_TableEntry._fields.index("bias"))
_FIRST_ROW = tl.constexpr(_TableEntry._fields.index("first_row"))

_MATRICES_PER_EXPERT = tl.constexpr(len(Expert._fields))
_GATE = tl.constexpr(Expert._fields.index("gate"))
_UP = tl.constexpr(Expert._fields.index("up"))
_DOWN = tl.constexpr(Expert._fields.index("down"))


class _SortedPairs(NamedTuple):
    """The pairs of each local expert. Pair `token * top_k + choice` is listed by that number."""

    pair_ids: tl.tensor
    """[num_local_experts, num_pairs], of which each row's first `counts` are filled."""
    counts: tl.tensor
    """[num_local_experts]"""


class TritonExperts(ExpertTable):
    """A layer's local experts, and `addresses` [num_local_experts, 3, 5]: a _TableEntry for gate, up and down."""

    def __init__(self, experts: Sequence[Expert], expert_map: Tensor) -> None:
        self.experts = experts
        self.expert_map = expert_map
        gates_and_ups = [matrix for expert in experts for matrix in (expert.gate, expert.up)]
        downs = [expert.down for expert in experts]
        for matrices in (gates_and_ups, downs):
            if len(set(map(_format_of, matrices))) > 1:
                raise UnsupportedError("On a GPU, the experts of one layer must all be stored in one format.")
        entries = [[_table_entry(matrix) for matrix in expert] for expert in experts]
        self.addresses = torch.tensor(entries, dtype=torch.int64, device=expert_map.device)
        self.aligned = all(entry.weight % 16 == 0 for expert in entries for entry in expert)


def _format_of(matrix: Matrix) -> tuple[object, ...]:
    """All that the matrices of one launch must share."""
    tensors = matrix_view(matrix)
    dtypes_and_strides = [(rows.ptr.dtype, rows.row_stride) for rows in (tensors.weight, tensors.scales, tensors.zeros)]
    return weight_layout(matrix, block_k=1), *dtypes_and_strides, tensors.bias.dtype


def _table_entry(matrix: Matrix) -> _TableEntry:
    tensors = matrix_view(matrix)
    return _TableEntry(
        weight=tensors.weight.ptr.data_ptr(),
        scales=tensors.scales.ptr.data_ptr(),
        zeros=tensors.zeros.ptr.data_ptr(),
        bias=tensors.bias.data_ptr(),
        first_row=tensors.first_row,
    )


@triton.jit
def _local_expert(expert_map: tl.tensor, expert_id: tl.tensor, num_experts: tl.tensor) -> tl.tensor:
    """Each id's index on this rank, or -1 if it is remote or not valid."""
    return tl.load(expert_map + expert_id, (expert_id >= 0) & (expert_id < num_experts), other=-1)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort(
    sorted_pairs: _SortedPairs,
    topk_ids: RowView,
    expert_map: tl.tensor,
    num_pairs: tl.tensor,
    num_experts: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (local experts,). Each scans all the pairs and lists its own, in order."""
    expert = tl.program_id(0)
    count = 0
    for first_pair in range(0, num_pairs, BLOCK):
        pair = first_pair + tl.arange(0, BLOCK)
        expert_id = tl.load(row_ptr(topk_ids, pair // TOP_K) + pair % TOP_K, pair < num_pairs, other=-1)
        is_own = (_local_expert(expert_map, expert_id, num_experts) == expert).to(tl.int32)
        list_end = sorted_pairs.pair_ids + expert * num_pairs + count
        tl.store(list_end + tl.cumsum(is_own, axis=0) - 1, pair, is_own > 0)
        count += tl.sum(is_own)
    tl.store(sorted_pairs.counts + expert, count)


@triton.jit
def _find_tile(
    sorted_pairs: _SortedPairs,
    num_pairs: tl.tensor,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, which is past the last if it has no work, its pairs [1, BLOCK_M], and their mask.

    Each expert's list is cut into tiles of BLOCK_M pairs, and the grid's first axis numbers all the tiles in order.
    """
    tile = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    tiles_per_expert = tl.cdiv(tl.load(sorted_pairs.counts + experts, experts < NUM_LOCAL_EXPERTS, other=0), BLOCK_M)
    is_earlier = tl.cumsum(tiles_per_expert, axis=0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    tile_in_expert = tile - tl.sum(tl.where(is_earlier, tiles_per_expert, 0))
    index = (tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    pair_mask = index < tl.load(sorted_pairs.counts + expert, expert < NUM_LOCAL_EXPERTS, other=0)
    pair = tl.load(sorted_pairs.pair_ids + expert * num_pairs + index, pair_mask, other=0)
    return expert, pair, pair_mask


@triton.jit
def _load_matrix(entry: tl.tensor, template: MatrixView, ALIGNED: tl.constexpr) -> MatrixView:
    """The matrix of a _TableEntry, with the dtypes and strides of `template`."""
    weight = tl.load(entry + _WEIGHT).to(template.weight.ptr.dtype)
    if ALIGNED:
        weight = tl.multiple_of(weight, 16)
    scales = tl.load(entry + _SCALES).to(template.scales.ptr.dtype)
    zeros = tl.load(entry + _ZEROS).to(template.zeros.ptr.dtype)
    return MatrixView(
        weight=RowView(weight, template.weight.row_stride),
        scales=RowView(scales, template.scales.row_stride),
        zeros=RowView(zeros, template.zeros.row_stride),
        bias=tl.load(entry + _BIAS).to(template.bias.dtype),
        first_row=tl.load(entry + _FIRST_ROW).to(tl.int32),
    )


@triton.jit(do_not_specialize=["num_pairs"])
def _multiply(
    out: RowView,
    x: RowView,
    x_scales: RowView | None,
    template: MatrixView,
    activation: ActivationArguments | None,
    addresses: tl.tensor,
    sorted_pairs: _SortedPairs,
    num_pairs: tl.tensor,
    PAIRS_PER_INPUT: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (tiles of pairs, blocks of output features). `out` has a row for each pair.

    With an activation it multiplies by gate and up, and `x` has a row for each token.
    Without, it multiplies by down, and `x` has a row for each pair.
    """
    expert, pair, pair_mask = _find_tile(sorted_pairs, num_pairs, NUM_LOCAL_EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert < NUM_LOCAL_EXPERTS:
        row = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
        entries = addresses + expert * _MATRICES_PER_EXPERT * _ENTRY_SIZE
        matrix = _load_matrix(entries + (_DOWN if activation is None else _UP) * _ENTRY_SIZE, template, ALIGNED)
        row_mask = row < OUT_FEATURES
        acc = load_bias_tile(matrix, row, row_mask, LAYOUT, BLOCK_M)
        if activation is not None:
            gate_matrix = _load_matrix(entries + _GATE * _ENTRY_SIZE, template, ALIGNED)
            gate = load_bias_tile(gate_matrix, row, row_mask, LAYOUT, BLOCK_M)

        source = pair // PAIRS_PER_INPUT
        for first_column in range(0, LAYOUT.in_features, BLOCK_K):
            inputs = load_input_tile(row_ptr(x, source), pair_mask, first_column, LAYOUT, BLOCK_K)
            scales = load_input_scales(x_scales, source, pair_mask, first_column // BLOCK_K)
            acc = add_matmul(acc, matrix, row, row_mask, first_column, inputs, scales, LAYOUT, DOT_DTYPE)
            if activation is not None:
                gate = add_matmul(gate, gate_matrix, row, row_mask, first_column, inputs, scales, LAYOUT, DOT_DTYPE)

        if activation is not None:
            acc = activate(gate, acc, activation)
        store_float(row_ptr(out, pair) + row, acc, pair_mask & row_mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _mix(
    out: RowView,
    shared: RowView | None,
    pair_results: RowView,
    topk_ids: RowView,
    topk_weights: RowView,
    expert_map: tl.tensor,
    num_tokens: tl.tensor,
    num_experts: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Grid: (blocks of tokens, blocks of channels). Sums the results of each token's local pairs, by their weights."""
    token = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    channel = (tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM))[None, :]
    mask = (token < num_tokens) & (channel < HIDDEN_SIZE)
    acc = tl.zeros((BLOCK_TOKENS, BLOCK_DIM), tl.float32)
    for choice in tl.static_range(TOP_K):
        expert_id = tl.load(row_ptr(topk_ids, token) + choice, token < num_tokens, other=-1)
        is_local = _local_expert(expert_map, expert_id, num_experts) >= 0
        result = load_float(row_ptr(pair_results, token * TOP_K + choice) + channel, mask & is_local)
        acc += result * load_float(row_ptr(topk_weights, token) + choice, is_local)
    if shared is not None:
        acc += load_float(row_ptr(shared, token) + channel, mask)
    store_float(row_ptr(out, token) + channel, acc, mask)


def _sort_pairs(launch: Launcher, topk_ids: Tensor, table: TritonExperts) -> _SortedPairs:
    num_local_experts = len(table.experts)
    num_pairs = topk_ids.numel()
    sorted_pairs = _SortedPairs(
        pair_ids=launch.scratch("pair ids", num_local_experts, num_pairs, dtype=torch.int32),
        counts=launch.scratch("pair counts", num_local_experts, dtype=torch.int32),
    )
    launch(
        _sort,
        grid=(num_local_experts,),
        sorted_pairs=sorted_pairs,
        topk_ids=view(RowView, topk_ids),
        expert_map=table.expert_map,
        num_pairs=num_pairs,
        num_experts=len(table.expert_map),
        TOP_K=topk_ids.shape[1],
        BLOCK=1024,
    )
    return sorted_pairs


def _grouped_matmul(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    table: TritonExperts,
    sorted_pairs: _SortedPairs,
    activation: ActivationArguments | None,
    pairs_per_input: int,
) -> None:
    """Gate and up if there is an activation, and otherwise down. `pairs_per_input` pairs share each row of `x`."""
    num_pairs, out_features = out.shape
    num_local_experts = len(table.experts)
    template = table.experts[0].down if activation is None else table.experts[0].up
    dtype = dot_dtype(x, template)
    has_few_pairs = num_pairs <= FEW_PAIRS_PER_EXPERT * len(table.expert_map)
    tile = launch.tile(TileKind.MOE_FEW_TOKENS if has_few_pairs else TileKind.MOE, dtype)
    inputs = inputs_for(launch, x, template, tile, may_round=not has_few_pairs)
    max_tiles = min(num_local_experts, num_pairs) + num_pairs // tile.block_m  # each expert's last may be partial
    launch(
        _multiply,
        grid=(max_tiles, cdiv(out_features, tile.block_n)),
        tile=tile,
        out=view(RowView, out),
        x=view(RowView, inputs.x),
        x_scales=inputs.scales,
        template=matrix_view(template),
        activation=activation,
        addresses=table.addresses,
        sorted_pairs=sorted_pairs,
        num_pairs=num_pairs,
        PAIRS_PER_INPUT=pairs_per_input,
        OUT_FEATURES=out_features,
        NUM_LOCAL_EXPERTS=num_local_experts,
        BLOCK_EXPERTS=next_power_of_2(num_local_experts),
        ALIGNED=table.aligned,
        LAYOUT=weight_layout(template, inputs.block_k, launch.target.has_fp8),
        DOT_DTYPE=triton_dtype(dtype),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=inputs.block_k,
    )


def moe(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    table: TritonExperts,
    activation: Activation,
    shared: Tensor | None,
) -> None:
    """`Kernels.moe`."""
    num_tokens, top_k = topk_ids.shape
    num_pairs = num_tokens * top_k
    hidden_size = x.shape[1]
    pair_results = launch.scratch("pair results", num_pairs, hidden_size, dtype=x.dtype)
    if table.experts and num_pairs:
        sorted_pairs = _sort_pairs(launch, topk_ids, table)
        intermediate_size = len(table.experts[0].up.weight)
        activated = launch.scratch("activated", num_pairs, intermediate_size, dtype=x.dtype)
        gating = arguments_of(activation)
        _grouped_matmul(launch, activated, x, table, sorted_pairs, activation=gating, pairs_per_input=top_k)
        _grouped_matmul(launch, pair_results, activated, table, sorted_pairs, activation=None, pairs_per_input=1)

    block_dim = min(next_power_of_2(hidden_size), _MIX_ELEMENTS)
    block_tokens = _MIX_ELEMENTS // block_dim
    launch(
        _mix,
        grid=(cdiv(num_tokens, block_tokens), cdiv(hidden_size, block_dim)),
        out=view(RowView, out),
        shared=optional_view(RowView, shared),
        pair_results=view(RowView, pair_results),
        topk_ids=view(RowView, topk_ids),
        topk_weights=view(RowView, topk_weights),
        expert_map=table.expert_map,
        num_tokens=num_tokens,
        num_experts=len(table.expert_map),
        TOP_K=top_k,
        HIDDEN_SIZE=hidden_size,
        BLOCK_TOKENS=block_tokens,
        BLOCK_DIM=block_dim,
    )
