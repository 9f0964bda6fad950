"""Keeps track of which stored tensors a model takes, and of what is wrong with them."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from atom_core.checkpoint.formats.weight_format import WeightFormat
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor
from atom_core.errors import CheckpointError, cannot_load
from atom_core.kernels.features import Feature

Shape = tuple[int, ...]
Fetch = Callable[[str], Tensor]
"""A claimed tensor by its name, at bind time."""

_MAX_NAMED = 5
_MAX_COLLECTED = 10_000


class Claims:
    """Problems are collected, not raised, so that one error names them all."""

    def __init__(self, stored: Mapping[str, StoredTensor], weight_format: WeightFormat) -> None:
        self.stored = stored
        if weight_format.is_decompressed:
            spent = weight_format.spent({name: tensor.dtype for name, tensor in stored.items()})
            self.stored = {name: tensor for name, tensor in stored.items() if name not in spent}
        self.weight_format = weight_format
        self.taken: set[str] = set()
        self.shard_checks: dict[str, Callable[[int], None]] = {}
        """By module: raises unless its format lets each rank take that many inputs."""
        self.needs: dict[Feature, str] = {}
        """What the weights ask of the kernels."""
        self._problems: dict[str, list[str]] = {}

    def take(self, name: str, dtypes: Collection[torch.dtype], shape: Shape, *, loose: bool = False) -> None:
        """A `loose` shape matches whatever dimensions of size 1 are added or left out."""
        tensor = self.stored.get(name)
        if tensor is None:
            self.report("Missing tensors", name)
            return
        self.taken.add(name)
        if isinstance(tensor, BlockTensor):
            self.report("Tensors of the wrong type", f"{tensor.name} is {tensor.kind}, expected floats")
        elif tensor.dtype not in dtypes:
            expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            self.report("Tensors of the wrong type", f"{tensor.name} is {tensor.dtype}, expected {expected}")
        elif not (same_but_for_ones(tensor.shape, shape) if loose else tensor.shape == shape):
            self.report("Misshapen tensors", f"{tensor.name} has shape {list(tensor.shape)}, expected {list(shape)}")

    def report(self, kind: str, detail: str) -> None:
        self._problems.setdefault(kind, []).append(detail)
        if len(self._problems[kind]) >= _MAX_COLLECTED:
            raise self.error()

    def error(self) -> CheckpointError:
        return cannot_load(
            f"its weights do not match its config.json. {self.problems().removesuffix('.')}",
            "Check that both come from the same model, and that no override changes a size.",
        )

    def problems(self) -> str:
        def some(items: list[str]) -> str:
            more = f"; and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
            return "; ".join(items[:_MAX_NAMED]) + more

        return " ".join(f"{kind}: {some(items)}." for kind, items in self._problems.items())


def same_but_for_ones(a: Shape, b: Shape) -> bool:
    """Whether two shapes are equal once their axes of size 1 are dropped."""
    return [size for size in a if size != 1] == [size for size in b if size != 1]
