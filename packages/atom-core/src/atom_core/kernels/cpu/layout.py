"""Repacks quantized matrices for the integer matmuls. csrc/matmul/strips.h describes the layout."""

from collections.abc import Callable

from atom_core.kernels.cpu import native
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix


class StripLayout(MemoryLayout):
    """`run` runs a native op by its name."""

    def __init__(self, library: native.Library, run: Callable[[str, Matrix], None]) -> None:
        self._library = library
        self._run = run

    def packed_size(self, matrix: Matrix) -> int:
        return self._library.packed_size(matrix) if matrix.weight.is_cpu else 0

    def repack(self, matrix: Matrix) -> None:
        self._run("repack", matrix)
