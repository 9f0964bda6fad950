"""Products with weights as they are stored. Tiles are decoded by integer arithmetic, which every target has."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.matrix import Encoding, Matrix
from atom_core.kernels.triton.common import at2, blocks, dot, load, padded, store, view
from atom_core.kernels.triton.launching import Launcher

FEW_TOKENS = 32
_PLAIN, _FP8, _INT8, _OFFSET_INT8, _OFFSET_INT4, _FP4 = (tl.constexpr(int(encoding)) for encoding in Encoding)


def parts(matrix: Matrix) -> tuple[Any, ...]:
    """The weight stands in for any part that is absent."""
    weight = matrix.weight
    scales, zeros, bias = (weight if part is None else part for part in (matrix.scales, matrix.zeros, matrix.bias))
    return *view(weight), *view(scales), *view(zeros), bias, matrix.first_row


def form(matrix: Matrix, depth: int) -> tuple[int, ...]:
    """What is compiled in: encoding, columns, a block's sides, a tile's columns to one scale, zeros, bias."""
    columns = matrix.columns or matrix.weight.shape[1]
    across = matrix.block_columns or columns
    span = depth if across >= columns else math.gcd(across, depth)
    flags = matrix.zeros is not None, matrix.bias is not None
    return int(matrix.encoding), columns, matrix.block_rows, across, span, *flags


def factor_dtype(x: Tensor, matrix: Matrix) -> torch.dtype:
    """Plain weights are never rounded, and quantized ones take the type of the activations."""
    return x.dtype if matrix.weight.dtype in (x.dtype, torch.uint8) else torch.float32


def triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


@triton.jit
def _from_half(bits: tl.tensor) -> Any:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(rows: tl.tensor, real: tl.tensor, first: tl.tensor, FORM: tl.constexpr, DEPTH: tl.constexpr) -> Any:
    if FORM[0] >= _OFFSET_INT4:
        byte = (first // 2 + tl.arange(0, DEPTH // 2))[None, :]
        both = tl.load(rows + byte, real & (byte < (FORM[1] + 1) // 2), other=0).to(tl.int32)
        code = tl.interleave(both & 15, both >> 4)
    else:
        byte = (first + tl.arange(0, DEPTH))[None, :]
        code = tl.load(rows + byte, real & (byte < FORM[1]), other=0).to(tl.int32)
    if FORM[0] == _FP8:
        magnitude = code & 127
        nan_bit = (magnitude + 1) & 128  # only NaN's code carries, and so fills float16's wider exponent
        value = _from_half((code & 128) << 8 | (nan_bit | magnitude) << 7) * 256.0
    elif FORM[0] == _FP4:
        value = _from_half((code & 8) << 12 | (code & 7) << 9) * 16384.0
    elif FORM[0] == _INT8:
        value = ((code ^ 128) - 128).to(tl.float32)
    else:
        value = (code - (128 if FORM[0] == _OFFSET_INT8 else 8)).to(tl.float32)
    return value


@triton.jit
def weight_tile(
    matrix: tl.tuple, row: tl.tensor, real: tl.tensor, first: tl.tensor, FORM: tl.constexpr, DEPTH: tl.constexpr
) -> Any:
    """[rows, DEPTH], from column `first`. `row` and `real` are columns."""
    rows = matrix[0] + row.to(tl.int64) * matrix[1]
    if FORM[0] == _PLAIN:
        column = (first + tl.arange(0, DEPTH))[None, :]
        tile = tl.load(rows + column, real & (column < FORM[1]), other=0.0)
    else:
        SPAN: tl.constexpr = FORM[4]
        column = (first + tl.arange(0, DEPTH // SPAN) * SPAN)[None, :]
        down = (row + matrix[7]) // FORM[2]
        across = column // FORM[3]
        mask = real & (column < FORM[1])
        if matrix[2].dtype.element_ty == tl.uint8:
            scale = tl.exp2(tl.load(matrix[2] + down * matrix[3] + across, mask, other=0).to(tl.float32) - 127)
        else:
            scale = load(matrix[2] + down * matrix[3] + across, mask)
        value = tl.reshape(_decode(rows, real, first, FORM, DEPTH), (row.shape[0], DEPTH // SPAN, SPAN))
        if FORM[5]:
            value -= tl.load(matrix[4] + down * matrix[5] + across, mask, other=0).to(tl.float32)[:, :, None]
        tile = tl.reshape(value * scale[:, :, None], (row.shape[0], DEPTH))
    return tile


@triton.jit
def bias_tile(matrix: tl.tuple, row: tl.tensor, real: tl.tensor, FORM: tl.constexpr, TOKENS: tl.constexpr) -> Any:
    total = tl.zeros((row.shape[0], TOKENS), tl.float32)
    if FORM[6]:
        total += load(matrix[6] + row, real)
    return total


@triton.jit
def input_tile(tokens: tl.tensor, real: tl.tensor, first: tl.tensor, FORM: tl.constexpr, DEPTH: tl.constexpr) -> Any:
    """[DEPTH, tokens]. Weights come first in every product, where the side of 16 or more tokens is not wasted."""
    column = (first + tl.arange(0, DEPTH))[:, None]
    return tl.load(tokens + column, real & (column < FORM[1]), other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    out: tl.tuple,
    x: tl.tuple,
    matrix: tl.tuple,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[None, :]
    output = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    head = tl.program_id(2)
    row = (head + 1) * HEAD_ROWS - OUTPUTS + output
    total = bias_tile(matrix, row, output < OUTPUTS, FORM, TOKENS)
    for first in range(0, FORM[1], DEPTH):
        weights = weight_tile(matrix, row, output < OUTPUTS, first, FORM, DEPTH)
        total = dot(weights, input_tile(at2(x, token, head), token < tokens, first, FORM, DEPTH), total, DTYPE)
    store(at2(out, token, head) + output, total, (token < tokens) & (output < OUTPUTS))


def product(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix) -> None:
    """Both are [tokens, heads, width]. Each head has an equal run of the rows, and takes the last of them."""
    tokens, heads, outputs = out.shape
    dtype = factor_dtype(x, matrix)
    tile = launch.tile("product of few" if tokens <= FEW_TOKENS else "product", dtype)
    depth = min(tile.depth, padded(x.shape[-1], 32))
    grid = blocks(tokens, tile.rows), blocks(outputs, tile.columns), heads
    sizes = outputs, len(matrix.weight) // heads, form(matrix, depth), triton_dtype(dtype), tile.rows, tile.columns
    launch(_product, grid, view(out), view(x), parts(matrix), tokens, *sizes, depth, tile=tile)


@triton.jit(do_not_specialize=["tokens"])
def _absorb(
    out: tl.tuple,
    x: tl.tuple,
    matrix: tl.tuple,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    first = tl.program_id(1) * DEPTH
    head = tl.program_id(2)
    channel = tl.arange(0, ROWS)
    weights = weight_tile(
        matrix, (head * HEAD_ROWS + channel)[:, None], (channel < INPUTS)[:, None], first, FORM, DEPTH
    )
    inputs = tl.load(at2(x, token, head) + channel[None, :], (token < tokens) & (channel < INPUTS)[None, :], other=0.0)
    column = (first + tl.arange(0, DEPTH))[None, :]
    total = dot(inputs, weights, tl.zeros((TOKENS, DEPTH), tl.float32), DTYPE)
    store(at2(out, token, head) + column, total, (token < tokens) & (column < FORM[1]))


def absorb(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix) -> None:
    """As `product`, but with the transpose of each head's first rows."""
    tokens, heads, inputs = x.shape
    depth = 64
    each = 16 if tokens <= FEW_TOKENS else 64
    dtype = triton_dtype(factor_dtype(x, matrix))
    sizes = inputs, len(matrix.weight) // heads, form(matrix, depth), dtype, each, padded(inputs, 16), depth
    grid = blocks(tokens, each), blocks(out.shape[-1], depth), heads
    launch(_absorb, grid, view(out), view(x), parts(matrix), tokens, *sizes)
