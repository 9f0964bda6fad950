"""What the reader of each layout makes of the tensors that it has claimed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from atom_core.checkpoint.claims import Fetch, Shape
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.errors import UnsupportedError


@dataclass(frozen=True)
class StoredMatrix(ABC):
    """`shape` is [outputs, inputs], or [count, outputs, inputs] for a stack."""

    shape: Shape
    values: str
    bias: str | None

    @property
    @abstractmethod
    def column_unit(self) -> int:
        """A rank's inputs must start at a multiple of this."""

    @abstractmethod
    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        """One for each matrix."""

    def check_shard(self, inputs: int) -> None:
        """Raise unless ranks can each take a shard of this many inputs."""
        if inputs != self.shape[-1] and inputs % self.column_unit:
            raise UnsupportedError(
                f"ATOM would give each rank {inputs} columns of {self.values}, but its format divides only by "
                f"{self.column_unit}. Use a TP size that `atom inspect` lists, or expert parallelism."
            )
