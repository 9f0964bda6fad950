"""A stored matrix that is not read until it is sharded, so that only one converted copy exists at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from atom_core.checkpoint.formats.activation_order import sort_by_group
from atom_core.kernels.matrix import Matrix


@dataclass(frozen=True)
class LazyMatrix:
    """`read` gives the whole matrix, either as views of its file or as a conversion of its `sources`."""

    read: Callable[[], Matrix]
    sources: Sequence[Tensor] = ()
    group_ids: Tensor | None = None
    """The block of scales that each input uses, if the format lets them be in any order."""

    @classmethod
    def of(cls, matrix: Matrix) -> "LazyMatrix":
        return cls(lambda: matrix)

    def rows(self, start: int, stop: int, step: int = 1) -> "LazyMatrix":
        return replace(self, read=lambda: self.read().rows(start, stop, step))

    def inputs(self, columns: range) -> Matrix:
        """Reads it, and keeps these inputs."""
        if self.group_ids is None:
            return self.read().inputs(columns.start, columns.stop)
        return sort_by_group(self.read(), self.group_ids, columns)
