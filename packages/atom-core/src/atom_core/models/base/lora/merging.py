"""A layer's weight with its low-rank update added, for the few things that need the sum itself."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from atom_core.kernels.arguments import LowRank
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context

ROWS_AT_ONCE = 1024


def merged_rows(context: Context, matrices: Iterable[Matrix], left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """The rows of all `matrices`, plus left [rows, rank] @ right [rank, columns], in float32 blocks.

    It uses the kernels, since the bits of torch's matmul depend on its threads.
    """
    update = LowRank(torch.eye(len(right), dtype=torch.float32), copy_of(right, torch.float32), 1.0, 0, 0)
    start = 0
    for matrix in matrices:
        for block in _dense_rows(context, matrix._replace(bias=None)):
            latents = copy_of(left[start : start + len(block)], torch.float32)
            context.kernels.add_low_rank(block, latents, torch.zeros(len(block), dtype=torch.int64), [update])
            start += len(block)
            yield block


def copy_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, and no view of a file."""
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor)


def _dense_rows(context: Context, matrix: Matrix) -> Iterator[Tensor]:
    num_rows = len(matrix.weight)
    is_plain = matrix.encoding is Encoding.PLAIN
    if is_plain and matrix.packed is None:
        yield from (copy_of(block, torch.float32) for block in matrix.weight.split(ROWS_AT_ONCE))
    elif not is_plain and matrix.order is None:
        for rows in torch.arange(num_rows).split(ROWS_AT_ONCE):
            block = torch.empty(len(rows), matrix.columns, dtype=torch.float32)
            context.kernels.embed_quantized(block, matrix, rows, 0, num_rows)
            yield block
    else:  # only a matmul reads repacked floats, or columns that have been reordered
        transposed = torch.empty(matrix.columns, num_rows, dtype=torch.float32)
        context.kernels.linear(transposed, torch.eye(matrix.columns, dtype=context.dtype), [matrix])
        yield copy_of(transposed.T, torch.float32)
