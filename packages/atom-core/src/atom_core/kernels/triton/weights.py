"""Reads tiles of a Matrix as it is stored, and multiplies by them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.encodings import NumberFormat, encoding_spec
from atom_core.kernels.matrix import E8M0_BIAS, Matrix
from atom_core.kernels.triton.common import dot, load_float
from atom_core.kernels.triton.small_floats import as_e4m3, decode_e2m1, decode_e4m3
from atom_core.kernels.triton.views import RowView, row_ptr, view

_E8M0_BIAS = tl.constexpr(E8M0_BIAS)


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
    bits: int
    stored_bits: int
    offset: int
    levels: tuple[int, ...]
    in_features: int
    block_rows: int
    block_columns: int
    columns_per_scale: int
    """A tile loads one scale for this many of its columns, which divides both its width and a block's."""
    has_zeros: bool
    has_bias: bool
    native_fp8: bool
    """Whether the device converts the codes itself."""


def matrix_view(matrix: Matrix) -> MatrixView:
    """The matrix's tensors, as a kernel's argument."""
    return MatrixView(
        weight=view(RowView, matrix.weight),
        scales=view(RowView, matrix.weight if matrix.scales is None else matrix.scales),
        zeros=view(RowView, matrix.weight if matrix.zeros is None else matrix.zeros),
        bias=matrix.weight if matrix.bias is None else matrix.bias,
        first_row=matrix.first_row,
    )


def weight_layout(matrix: Matrix, block_k: int, has_fp8: bool = False) -> WeightLayout:
    """The matrix's layout, for tiles of `block_k` columns."""
    spec = encoding_spec(matrix.encoding)
    if not spec.on_gpus:
        raise ValueError(f"Triton does not take {matrix.encoding.name} weights.")
    if not matrix.has_only_scales_and_zeros:
        raise ValueError("Triton does not take a matrix with mins, super-blocks or an order.")
    in_features = matrix.columns or matrix.weight.shape[1]
    block_columns = matrix.block_columns or in_features
    return WeightLayout(
        number_format=spec.number_format,
        bits=spec.bits,
        stored_bits=spec.stored_bits,
        offset=spec.offset,
        levels=spec.levels,
        in_features=in_features,
        block_rows=matrix.block_rows,
        block_columns=block_columns,
        columns_per_scale=block_k if block_columns >= in_features else math.gcd(block_columns, block_k),
        has_zeros=matrix.zeros is not None,
        has_bias=matrix.bias is not None,
        native_fp8=has_fp8 and spec.number_format == "e4m3",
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
    if LAYOUT.stored_bits == 4:
        byte = (first_column // 2 + tl.arange(0, BLOCK_K // 2))[None, :]
        packed = tl.load(rows + byte, row_mask & (byte < (LAYOUT.in_features + 1) // 2), other=0).to(tl.int32)
        codes = tl.interleave(packed & 15, packed >> 4)
    else:
        tl.static_assert(LAYOUT.stored_bits == 8, "Triton cannot unpack codes of this many bits.")
        byte = (first_column + tl.arange(0, BLOCK_K))[None, :]
        codes = tl.load(rows + byte, row_mask & (byte < LAYOUT.in_features), other=0).to(tl.int32)
    return codes


@triton.jit
def _to_float(codes: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """codes - OFFSET. They become the last bits of 2 ** 23, since a GPU converts integers slowly."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + OFFSET)


@triton.jit
def _decode(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The value of each code in float32, before any zero or scale."""
    if LAYOUT.native_fp8:
        values = as_e4m3(codes).to(tl.float32)
    elif LAYOUT.number_format == "e4m3":
        values = decode_e4m3(codes)
    elif LAYOUT.number_format == "e2m1":
        values = decode_e2m1(codes)
    elif LAYOUT.number_format == "nonlinear":
        values = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            values = tl.where(codes == code, LAYOUT.levels[code], values)
    elif LAYOUT.number_format == "signed":
        tl.static_assert(LAYOUT.bits == 8, "Triton cannot read signed codes of this many bits.")
        values = _to_float(codes ^ 128, 128)
    else:
        tl.static_assert(LAYOUT.number_format == "unsigned", "Triton cannot decode this number format.")
        values = _to_float(codes & ((1 << LAYOUT.bits) - 1), LAYOUT.offset)
    return values


@triton.jit
def _load_scales_and_zeros(
    matrix: MatrixView, row: tl.tensor, row_mask: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In float32, for the blocks that hold these rows and columns."""
    block_row = (row + matrix.first_row) // LAYOUT.block_rows
    block_column = column // LAYOUT.block_columns
    in_bounds = row_mask & (column < LAYOUT.in_features)
    scale_ptrs = matrix.scales.ptr + block_row * matrix.scales.row_stride + block_column
    if scale_ptrs.dtype.element_ty == tl.uint8:
        scales = tl.exp2(tl.load(scale_ptrs, in_bounds, other=0).to(tl.float32) - _E8M0_BIAS)
    else:
        scales = load_float(scale_ptrs, in_bounds)
    zeros = tl.zeros_like(scales)
    if LAYOUT.has_zeros:
        zero_ptrs = matrix.zeros.ptr + block_row * matrix.zeros.row_stride + block_column
        zeros = tl.load(zero_ptrs, in_bounds, other=0).to(tl.float32)
    return scales, zeros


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
        scales, zeros = _load_scales_and_zeros(matrix, row, row_mask, column, LAYOUT)
        values = _decode(_load_codes(rows, row_mask, first_column, LAYOUT, BLOCK_K), LAYOUT)
        values = tl.reshape(values, (row.shape[0], NUM_SCALES, LAYOUT.columns_per_scale))
        tile = tl.reshape((values - zeros[:, :, None]) * scales[:, :, None], (row.shape[0], BLOCK_K))
    return tile


@triton.jit
def add_matmul(
    acc: tl.tensor,
    matrix: MatrixView,
    row: tl.tensor,
    row_mask: tl.tensor,
    first_column: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
) -> tl.tensor:
    """acc [rows, tokens] plus a tile of weights times inputs [columns, tokens].

    Where one scale spans the tile's columns it multiplies the sums, so that no weight is rounded. Inputs that are
    bytes are FP8, and only they have `input_scales` [1, tokens].
    """
    BLOCK_K: tl.constexpr = inputs.shape[0]
    if LAYOUT.number_format == "plain" or LAYOUT.columns_per_scale < BLOCK_K:
        acc = dot(load_weight_tile(matrix, row, row_mask, first_column, LAYOUT, BLOCK_K), inputs, acc, DOT_DTYPE)
    else:
        scales, zeros = _load_scales_and_zeros(matrix, row, row_mask, first_column, LAYOUT)
        codes = _load_codes(row_ptr(matrix.weight, row), row_mask, first_column, LAYOUT, BLOCK_K)
        if inputs.dtype == tl.uint8:
            acc += tl.dot(as_e4m3(codes), as_e4m3(inputs)) * scales * input_scales
        else:
            acc += dot(_decode(codes, LAYOUT) - zeros, inputs, tl.zeros_like(acc), DOT_DTYPE) * scales
    return acc


@triton.jit
def load_bias_tile(
    matrix: MatrixView, row: tl.tensor, row_mask: tl.tensor, LAYOUT: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """The accumulator [rows, BLOCK_M] that a matmul starts from: the bias, or zeros."""
    acc = tl.zeros((row.shape[0], BLOCK_M), tl.float32)
    if LAYOUT.has_bias:
        acc += load_float(matrix.bias + row, row_mask)
    return acc
