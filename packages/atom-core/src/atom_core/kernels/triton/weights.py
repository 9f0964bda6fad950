"""Reads tiles of a Matrix as it is stored. Codes are decoded by integer arithmetic, which every target has."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.matrix import E8M0_BIAS, NONLINEAR_LEVELS, Matrix, NumberFormat, encoding_spec
from atom_core.kernels.triton.common import load_float
from atom_core.kernels.triton.small_floats import decode_e2m1, decode_e4m3
from atom_core.kernels.triton.views import RowView, row_ptr, view

_E8M0_BIAS = tl.constexpr(E8M0_BIAS)
_NONLINEAR_LEVELS = tl.constexpr(NONLINEAR_LEVELS)


class MatrixView(NamedTuple):
    """The part of a Matrix that a kernel gets at run time. The weight stands in for any tensor that is absent."""

    weight: RowView
    scales: RowView
    zeros: RowView
    bias: tl.tensor
    first_row: int


class WeightLayout(NamedTuple):
    """The part of a Matrix that is compiled into a kernel, as its LAYOUT. It begins with the EncodingSpec."""

    number_format: NumberFormat
    bits: int | None
    offset: int
    mask: int
    in_features: int
    block_rows: int
    block_columns: int
    columns_per_scale: int
    """A tile loads one scale for this many of its columns, which divides both its width and a block's."""
    has_zeros: bool
    has_bias: bool


def matrix_view(matrix: Matrix) -> MatrixView:
    """The matrix's tensors, as a kernel's argument."""
    return MatrixView(
        weight=view(RowView, matrix.weight),
        scales=view(RowView, matrix.weight if matrix.scales is None else matrix.scales),
        zeros=view(RowView, matrix.weight if matrix.zeros is None else matrix.zeros),
        bias=matrix.weight if matrix.bias is None else matrix.bias,
        first_row=matrix.first_row,
    )


def weight_layout(matrix: Matrix, block_k: int) -> WeightLayout:
    """The matrix's layout, for tiles of `block_k` columns."""
    spec = encoding_spec(matrix.encoding)
    if not matrix.has_only_scales_and_zeros:
        raise ValueError("Triton does not take a matrix with mins, super-blocks or an order.")
    in_features = matrix.columns or matrix.weight.shape[1]
    block_columns = matrix.block_columns or in_features
    return WeightLayout(
        number_format=spec.number_format,
        bits=spec.bits,
        offset=spec.offset,
        mask=spec.mask,
        in_features=in_features,
        block_rows=matrix.block_rows,
        block_columns=block_columns,
        columns_per_scale=block_k if block_columns >= in_features else math.gcd(block_columns, block_k),
        has_zeros=matrix.zeros is not None,
        has_bias=matrix.bias is not None,
    )


def dot_dtype(x: Tensor, matrix: Matrix) -> torch.dtype:
    """The dtype of both factors. Plain weights are never rounded, and quantized ones take that of the activations."""
    return x.dtype if matrix.weight.dtype in (x.dtype, torch.uint8) else torch.float32


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    """Triton's name for a float dtype."""
    return getattr(tl, str(dtype).removeprefix("torch."))


@triton.jit
def _load_codes(
    rows: tl.tensor, row_mask: tl.tensor, first_column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """int32 [rows, BLOCK_K], one code in each."""
    if LAYOUT.bits == 4:
        byte = (first_column // 2 + tl.arange(0, BLOCK_K // 2))[None, :]
        packed = tl.load(rows + byte, row_mask & (byte < (LAYOUT.in_features + 1) // 2), other=0).to(tl.int32)
        codes = tl.interleave(packed & 15, packed >> 4)
    else:
        tl.static_assert(LAYOUT.bits == 8, "Triton cannot unpack codes of this many bits.")
        byte = (first_column + tl.arange(0, BLOCK_K))[None, :]
        codes = tl.load(rows + byte, row_mask & (byte < LAYOUT.in_features), other=0).to(tl.int32)
    return codes


@triton.jit
def _decode(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The value of each code in float32, before any zero or scale."""
    if LAYOUT.number_format == "e4m3":
        values = decode_e4m3(codes)
    elif LAYOUT.number_format == "e2m1":
        values = decode_e2m1(codes)
    elif LAYOUT.number_format == "nonlinear":
        values = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            values = tl.where(codes == code, _NONLINEAR_LEVELS[code], values)
    elif LAYOUT.number_format == "signed":
        tl.static_assert(LAYOUT.bits == 8, "Triton cannot read signed codes of this many bits.")
        values = ((codes ^ 128) - 128).to(tl.float32)
    else:
        tl.static_assert(LAYOUT.number_format == "unsigned", "Triton cannot decode this number format.")
        values = ((codes & LAYOUT.mask) - LAYOUT.offset).to(tl.float32)
    return values


@triton.jit
def load_weight_tile(
    matrix: MatrixView,
    row: tl.tensor,
    row_mask: tl.tensor,
    first_column: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Weights [rows, BLOCK_K], in float32 unless they are plain. `row` and `row_mask` are [rows, 1]."""
    rows = row_ptr(matrix.weight, row)
    if LAYOUT.number_format == "plain":
        column = (first_column + tl.arange(0, BLOCK_K))[None, :]
        tile = tl.load(rows + column, row_mask & (column < LAYOUT.in_features), other=0.0)
    else:
        NUM_SCALES: tl.constexpr = BLOCK_K // LAYOUT.columns_per_scale
        column = (first_column + tl.arange(0, NUM_SCALES) * LAYOUT.columns_per_scale)[None, :]
        scale_row = (row + matrix.first_row) // LAYOUT.block_rows
        scale_column = column // LAYOUT.block_columns
        in_bounds = row_mask & (column < LAYOUT.in_features)
        scale_ptrs = matrix.scales.ptr + scale_row * matrix.scales.row_stride + scale_column
        if scale_ptrs.dtype.element_ty == tl.uint8:
            scales = tl.exp2(tl.load(scale_ptrs, in_bounds, other=0).to(tl.float32) - _E8M0_BIAS)
        else:
            scales = load_float(scale_ptrs, in_bounds)

        values = _decode(_load_codes(rows, row_mask, first_column, LAYOUT, BLOCK_K), LAYOUT)
        values = tl.reshape(values, (row.shape[0], NUM_SCALES, LAYOUT.columns_per_scale))
        if LAYOUT.has_zeros:
            zero_ptrs = matrix.zeros.ptr + scale_row * matrix.zeros.row_stride + scale_column
            values -= tl.load(zero_ptrs, in_bounds, other=0).to(tl.float32)[:, :, None]
        tile = tl.reshape(values * scales[:, :, None], (row.shape[0], BLOCK_K))
    return tile


@triton.jit
def load_bias_tile(
    matrix: MatrixView, row: tl.tensor, row_mask: tl.tensor, LAYOUT: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """The accumulator [rows, BLOCK_M] that a product starts from: the bias, or zeros."""
    acc = tl.zeros((row.shape[0], BLOCK_M), tl.float32)
    if LAYOUT.has_bias:
        acc += load_float(matrix.bias + row, row_mask)
    return acc
