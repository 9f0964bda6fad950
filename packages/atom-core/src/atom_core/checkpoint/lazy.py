"""A stored matrix that is not read until it is sharded, so that only one converted copy exists at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from atom_core.checkpoint.formats.activation_order import sort_by_group
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix


@dataclass(frozen=True)
class LazyMatrix:
    """`read` gives the whole matrix, either as views of its file or as a conversion of its `sources`.

    It leaves the bulk of a conversion to the layout that it is given, since torch may have only one thread.
    """

    read: Callable[[MemoryLayout], Matrix]
    sources: Sequence[Tensor] = ()
    group_ids: Tensor | None = None
    """The block of scales that each input uses, if the format lets them be in any order."""

    @classmethod
    def of(cls, matrix: Matrix) -> "LazyMatrix":
        return cls(lambda _: matrix)

    def rows(self, start: int, stop: int, step: int = 1) -> "LazyMatrix":
        return replace(self, read=lambda layout: self.read(layout).rows(start, stop, step))

    def inputs(self, columns: range, layout: MemoryLayout) -> Matrix:
        """Reads it, and keeps these inputs."""
        if self.group_ids is None:
            return self.read(layout).inputs(columns.start, columns.stop)
        return sort_by_group(self.read(layout), self.group_ids, columns, layout)


class LazyShard(NamedTuple):
    """A rank's rows of a stored matrix, and the inputs that it keeps of them."""

    stored: LazyMatrix
    columns: range
