"""Converts weights on the kernels' threads, and repacks matrices for the matmuls that take strips."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from atom_core.kernels.bits import BitSelection, bit_indices
from atom_core.kernels.cpu import native
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix


class CpuLayout(MemoryLayout):
    """Computes from rows. `run` runs a native op by its name."""

    def __init__(self, library: native.Library, run: Callable[..., None]) -> None:
        self._library = library
        self._run = run

    def select_bits(self, rows: Tensor, selection: BitSelection) -> Tensor:
        out = rows.new_empty(len(rows), selection.num_bytes)
        self._run("select_bits", out, rows, selection.moves)
        return out

    def copy(self, out: Tensor, weight: Tensor) -> None:
        if weight.ndim != 2 or weight.stride(1) != 1 or not weight.numel():
            super().copy(out, weight)
            return
        rows = weight.view(torch.uint8)
        self._run("select_bits", out.view(torch.uint8), rows, _every_bit(rows.shape[1]).moves)


@functools.lru_cache(maxsize=16)
def _every_bit(num_bytes: int) -> BitSelection:
    return BitSelection.of(bit_indices(num_bytes))


class StripLayout(CpuLayout):
    """csrc/matmul/strips.h and pair_strips.h describe it."""

    dequantized_dtype = torch.bfloat16  # it loses less than the rounding of activations in the other matmuls

    def packed_size(self, matrix: Matrix) -> int:
        # A plain matrix is computed from its file's bytes, unless it has been given its `columns`.
        return self._library.packed_size(matrix) if matrix.weight.is_cpu and matrix.columns else 0

    def repack(self, matrix: Matrix) -> None:
        self._run("repack", matrix)
