"""Rounds a matrix to 8 bits with one scale a row, whose products are faster than those of groups of 32."""

import torch
from torch import Tensor

from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import GROUP, Matrix

MAX_ERROR = 0.02
"""Of any row, relative to its norm. Weights in FP8 err by 0.026."""
_ROWS_TOGETHER = 64  # whose float32 copy stays in the cache
_LARGEST_LEVEL = 127


def quantize(weight: Tensor) -> Matrix | None:
    """None if a row's outliers would cost the rest of it too much, or if the kernel does not take the width."""
    num_rows, columns = weight.shape
    if columns % GROUP:
        return None
    levels = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(num_rows, 1, dtype=torch.float32)
    for rows, own_levels, own_scales in zip(
        *(one.split(_ROWS_TOGETHER) for one in (weight, levels, scales)), strict=True
    ):
        values = rows.to(torch.float32, copy=True)
        own_scales.copy_(values.abs().amax(1, keepdim=True) / _LARGEST_LEVEL)
        expected_errors = own_scales * (columns / 12) ** 0.5
        if not (expected_errors <= MAX_ERROR * values.norm(dim=1, keepdim=True)).all() or own_scales.isinf().any():
            return None
        own_levels.copy_(values.div_(own_scales.clamp(torch.finfo(torch.float32).tiny)).round_())
    return Matrix(levels.view(torch.uint8), None, scales, None, Encoding.INT8, columns, block_columns=columns)


def made(matrix: Matrix) -> bool:
    """Whether a matrix is in this form."""
    return matrix.encoding is Encoding.INT8 and matrix.packed is None and matrix.block_columns == matrix.columns
