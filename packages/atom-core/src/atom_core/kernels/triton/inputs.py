"""The activations of a matmul: as they are, or rounded to FP8 for a device that multiplies that twice as fast."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import FP8_BLOCK, Matrix
from atom_core.kernels.triton.common import cdiv, load_float, next_power_of_2
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.small_floats import encode_e4m3
from atom_core.kernels.triton.targets import Tile
from atom_core.kernels.triton.views import RowView, row_ptr, view

_NARROWEST_SCALED_SUM = 64
"""A tile with fewer columns would read too few bytes of each row at a time."""


class Inputs(NamedTuple):
    """What a matmul reads, and how many columns it takes in a turn of its loop."""

    x: Tensor
    scales: RowView | None
    """[num_tokens, groups], if `x` is bytes of FP8."""
    block_k: int


def meets_fp8_inputs(launch: Launcher, matrix: Matrix) -> bool:
    """Whether a matmul of this matrix with many 16-bit tokens rounds them."""
    has_whole_groups = matrix.block_columns % FP8_BLOCK == 0 or matrix.block_columns >= matrix.columns
    is_fp8 = matrix.encoding is Encoding.FP8 and matrix.zeros is None
    return launch.rounds_activations and launch.target.has_fp8 and is_fp8 and has_whole_groups


def inputs_for(launch: Launcher, x: Tensor, matrix: Matrix, tile: Tile, may_round: bool) -> Inputs:
    """If they `may_round`, x is [num_tokens, in_features]."""
    in_features = x.shape[-1]
    if may_round and x.itemsize == 2 and meets_fp8_inputs(launch, matrix):
        return _rounded(launch, x)
    block_k = min(tile.block_k, next_power_of_2(in_features, 32))
    if _NARROWEST_SCALED_SUM <= matrix.block_columns < block_k and block_k % matrix.block_columns == 0:
        block_k = matrix.block_columns
    return Inputs(x, None, block_k)


@triton.jit
def _round_to_fp8(
    codes: RowView, scales: RowView, x: RowView, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK_GROUPS: tl.constexpr
) -> None:
    """Grid: (tokens, blocks of groups). A group with a value that is not finite gets a scale of NaN."""
    token = tl.program_id(0)
    group = (tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS))[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    values = load_float(row_ptr(x, token) + column, column < WIDTH)
    largest = tl.max(tl.abs(values), axis=1, keep_dims=True)
    scale = tl.maximum(largest / 448, 1e-30) + tl.sum(values * 0, axis=1, keep_dims=True)
    tl.store(row_ptr(codes, token) + column, encode_e4m3(values / scale), column < WIDTH)
    tl.store(row_ptr(scales, token) + group, scale, group * GROUP < WIDTH)


def _rounded(launch: Launcher, x: Tensor) -> Inputs:
    num_tokens, width = x.shape
    num_groups = cdiv(width, FP8_BLOCK)
    codes = launch.scratch("FP8 inputs", num_tokens, width, dtype=torch.uint8)
    scales = view(RowView, launch.scratch("FP8 scales", num_tokens, num_groups))
    block_groups = 16
    launch(
        _round_to_fp8,
        grid=(num_tokens, cdiv(num_groups, block_groups)),
        codes=view(RowView, codes),
        scales=scales,
        x=view(RowView, x),
        WIDTH=width,
        GROUP=FP8_BLOCK,
        BLOCK_GROUPS=block_groups,
    )
    return Inputs(codes, scales, FP8_BLOCK)


@triton.jit
def load_input_tile(
    tokens: tl.tensor, token_mask: tl.tensor, first_column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Activations [BLOCK_K, tokens], from pointers [1, tokens] to each token's first.

    They are transposed since weights are the left factor of a matmul. The right one wastes less on a few tokens.
    """
    column = (first_column + tl.arange(0, BLOCK_K))[:, None]
    return tl.load(tokens + column, token_mask & (column < LAYOUT.in_features), other=0)


@triton.jit
def load_input_scales(scales: RowView | None, token: tl.tensor, token_mask: tl.tensor, group: tl.tensor) -> tl.tensor:
    """[1, tokens]"""
    if scales is None:
        return tl.full(token.shape, 1.0, tl.float32)
    else:  # noqa: RET505, since Triton would compile what follows a return
        return load_float(row_ptr(scales, token) + group, token_mask)
