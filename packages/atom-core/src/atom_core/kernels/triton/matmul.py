"""Matmuls with weights as they are stored. M counts tokens, N a matrix's rows, and K its columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.arguments import LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.triton.common import MIN_DOT_SIZE, cdiv, dot, load_float, next_power_of_2, store_float
from atom_core.kernels.triton.inputs import Inputs, inputs_for, load_input_scales, load_input_tile
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import Tile, TileKind
from atom_core.kernels.triton.views import HeadView, RowView, head_ptr, row_ptr, view
from atom_core.kernels.triton.weights import (
    MatrixView,
    add_matmul,
    dot_dtype,
    load_bias_tile,
    load_weight_tile,
    matrix_view,
    triton_dtype,
    weight_layout,
)

_FEW_TOKENS = 32
_PROGRAMS_PER_SM = 4
"""Enough of them to keep the memory busy."""


@triton.jit
def _is_wanted(token: tl.tensor, num_tokens: tl.tensor, wanted: tl.tensor | None) -> tl.tensor:
    mask = token < num_tokens
    if wanted is not None:
        mask &= tl.load(wanted + token, mask, other=0) != 0
    return mask


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul(
    out: HeadView,
    x: HeadView,
    x_scales: RowView | None,
    matrix: MatrixView,
    wanted: tl.tensor | None,
    num_tokens: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    ROWS_PER_HEAD: tl.constexpr,
    COLUMNS_PER_SPLIT: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (blocks of tokens, blocks of output features, heads). The accumulator is [BLOCK_N, BLOCK_M].

    If the columns are split, there is one head, and the last axis of the grid and the heads of `out` count the splits.
    """
    IS_SPLIT: tl.constexpr = LAYOUT.in_features > COLUMNS_PER_SPLIT
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    feature = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    head = tl.program_id(2) * (not IS_SPLIT)
    split = tl.program_id(2) * IS_SPLIT
    row = (head + 1) * ROWS_PER_HEAD - OUT_FEATURES + feature
    row_mask = feature < OUT_FEATURES
    token_mask = _is_wanted(token, num_tokens, wanted)
    if wanted is not None and tl.max(token_mask.to(tl.int32)) == 0:
        return

    acc = load_bias_tile(matrix, row, row_mask & (split == 0), LAYOUT, BLOCK_M)
    for offset in range(0, COLUMNS_PER_SPLIT, BLOCK_K):
        first_column = split * COLUMNS_PER_SPLIT + offset
        inputs = load_input_tile(head_ptr(x, token, head), token_mask, first_column, LAYOUT, BLOCK_K)
        scales = load_input_scales(x_scales, token, token_mask, first_column // BLOCK_K)
        acc = add_matmul(acc, matrix, row, row_mask, first_column, inputs, scales, LAYOUT, DOT_DTYPE)
    store_float(head_ptr(out, token, tl.program_id(2)) + feature, acc, token_mask & row_mask)


@triton.jit
def _sum_splits(
    out: RowView, partials: RowView, OUT_FEATURES: tl.constexpr, NUM_SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Grid: (tokens, blocks of output features). Atomic additions would give other bits from run to run."""
    token = tl.program_id(0)
    feature = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        total += load_float(row_ptr(partials, token) + split * OUT_FEATURES + feature, feature < OUT_FEATURES)
    store_float(row_ptr(out, token) + feature, total, feature < OUT_FEATURES)


def linear(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix) -> None:
    """`Kernels.linear`, for one matrix."""
    num_tokens, out_features = out.shape
    tile = _tile_for(launch, x, matrix)
    inputs = inputs_for(launch, x, matrix, tile, may_round=num_tokens > _FEW_TOKENS)
    inputs = inputs._replace(x=inputs.x[:, None])
    num_tiles = cdiv(out_features, tile.block_n)
    num_turns = cdiv(x.shape[1], inputs.block_k)
    most_splits = min(tile.most_splits, _PROGRAMS_PER_SM * launch.target.num_sms // num_tiles, num_turns)
    turns_per_split = cdiv(num_turns, max(most_splits, 1))
    num_splits = cdiv(num_turns, turns_per_split)
    dtype = dot_dtype(x, matrix)
    if num_splits == 1:
        _multiply(launch, out[:, None], inputs, matrix, tile, dtype)
        return
    partials = launch.scratch("splits", num_tokens, num_splits, out_features)
    _multiply(launch, partials, inputs, matrix, tile, dtype, turns_per_split=turns_per_split)
    block = 512
    launch(
        _sum_splits,
        grid=(num_tokens, cdiv(out_features, block)),
        out=view(RowView, out),
        partials=view(RowView, partials.flatten(1)),
        OUT_FEATURES=out_features,
        NUM_SPLITS=num_splits,
        BLOCK=block,
    )


def make_values(launch: Launcher, out: Tensor, latents: Tensor, kv_b_proj: Matrix, wanted: Tensor | None) -> None:
    """out [num_tokens, num_heads, v_head_dim] = latents [num_tokens, num_heads, kv_lora_rank] times each head's map.

    That is the last rows of its share of `kv_b_proj`. With `wanted` [num_tokens], the other tokens are left alone.
    """
    tile = _tile_for(launch, latents, kv_b_proj)
    inputs = inputs_for(launch, latents, kv_b_proj, tile, may_round=False)
    _multiply(launch, out, inputs, kv_b_proj, tile, dot_dtype(latents, kv_b_proj), wanted=wanted)


def _tile_for(launch: Launcher, x: Tensor, matrix: Matrix) -> Tile:
    kind = TileKind.MATMUL_FEW_TOKENS if x.shape[0] <= _FEW_TOKENS else TileKind.MATMUL
    return launch.tile(kind, dot_dtype(x, matrix))


def _multiply(
    launch: Launcher,
    out: Tensor,
    inputs: Inputs,
    matrix: Matrix,
    tile: Tile,
    dtype: torch.dtype,
    turns_per_split: int = 0,
    wanted: Tensor | None = None,
) -> None:
    num_tokens, heads_or_splits, out_features = out.shape
    _, num_heads, in_features = inputs.x.shape
    launch(
        _matmul,
        grid=(cdiv(num_tokens, tile.block_m), cdiv(out_features, tile.block_n), heads_or_splits),
        tile=tile,
        out=view(HeadView, out),
        x=view(HeadView, inputs.x),
        x_scales=inputs.scales,
        matrix=matrix_view(matrix),
        wanted=wanted,
        num_tokens=num_tokens,
        OUT_FEATURES=out_features,
        ROWS_PER_HEAD=matrix.weight.shape[0] // num_heads,
        COLUMNS_PER_SPLIT=(turns_per_split or cdiv(in_features, inputs.block_k)) * inputs.block_k,
        LAYOUT=weight_layout(matrix, inputs.block_k, launch.target.has_fp8),
        DOT_DTYPE=triton_dtype(dtype),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=inputs.block_k,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _absorb(
    out: HeadView,
    queries: HeadView,
    matrix: MatrixView,
    wanted: tl.tensor | None,
    num_tokens: tl.tensor,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROWS_PER_HEAD: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (blocks of tokens, blocks of the matrix's columns, heads). BLOCK_N covers NOPE_DIM, so there is no loop."""
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    first_column = tl.program_id(1) * BLOCK_K
    head = tl.program_id(2)
    token_mask = _is_wanted(token, num_tokens, wanted)
    if wanted is not None and tl.max(token_mask.to(tl.int32)) == 0:
        return
    channel = tl.arange(0, BLOCK_N)
    row = (head * ROWS_PER_HEAD + channel)[:, None]
    channel_mask = channel < NOPE_DIM
    weights = load_weight_tile(matrix, row, channel_mask[:, None], first_column, LAYOUT, BLOCK_K)

    query_ptrs = head_ptr(queries, token, head) + channel[None, :]
    query = tl.load(query_ptrs, token_mask & channel_mask[None, :], other=0.0)
    column = (first_column + tl.arange(0, BLOCK_K))[None, :]
    acc = dot(query, weights, tl.zeros((BLOCK_M, BLOCK_K), tl.float32), DOT_DTYPE)
    store_float(head_ptr(out, token, head) + column, acc, token_mask & (column < LAYOUT.in_features))

    rope_mask = token_mask & (column < ROPE_DIM)
    rotated = load_float(head_ptr(queries, token, head) + NOPE_DIM + column, rope_mask)
    store_float(head_ptr(out, token, head) + LAYOUT.in_features + column, rotated, rope_mask)


def absorb(
    launch: Launcher, out: Tensor, queries: Tensor, kv_b_proj: Matrix, shape: LatentShape, wanted: Tensor | None
) -> None:
    """MLA's weight absorption (DeepSeek-V2): move queries into the space of the cached latents.

    A query's first part is multiplied by the transpose of the map that makes its head's keys, which is the first rows
    of that head's share of `kv_b_proj`. Its rotary part is copied. `wanted` is as in `make_values`.
    """
    num_tokens, num_heads, _ = queries.shape
    nope_dim = shape.qk_nope_head_dim
    block_m = 16 if num_tokens <= _FEW_TOKENS else 64
    block_k = 64
    launch(
        _absorb,
        grid=(cdiv(num_tokens, block_m), cdiv(max(shape.kv_lora_rank, shape.qk_rope_head_dim), block_k), num_heads),
        out=view(HeadView, out),
        queries=view(HeadView, queries),
        matrix=matrix_view(kv_b_proj),
        wanted=wanted,
        num_tokens=num_tokens,
        NOPE_DIM=nope_dim,
        ROPE_DIM=shape.qk_rope_head_dim,
        ROWS_PER_HEAD=len(kv_b_proj.weight) // num_heads,
        LAYOUT=weight_layout(kv_b_proj, block_k, launch.target.has_fp8),
        DOT_DTYPE=triton_dtype(dot_dtype(queries, kv_b_proj)),
        BLOCK_M=block_m,
        BLOCK_N=next_power_of_2(nope_dim, MIN_DOT_SIZE),
        BLOCK_K=block_k,
    )
