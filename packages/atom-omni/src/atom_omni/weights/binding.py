"""Watches a model's own loader copy weights into its linear layers, and leaves out the copies that it can.

A whole weight stays in its mapped file, and a quantized one goes to the core as it is stored. Where each stored matrix
went is noted, since a LoRA names the stored ones.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.matrix import GROUP, Matrix
from atom_omni import linear, memory
from atom_omni.kernels import kernels_on
from atom_omni.weights.quantized import QuantizedWeight


class Placement(NamedTuple):
    """This rank's part of a stored matrix of `shape`, and where in a layer's outputs it lies."""

    layer: Any
    first_output: int
    shape: tuple[int, ...]
    rows: range
    columns: range


class Binding(TorchFunctionMode):
    """Around the loading of one model. If it does not `bind`, every copy is made."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, binds: bool) -> None:
        super().__init__()
        self.placements: dict[str, list[Placement]] = {}
        """By stored name. The list is empty for a weight that the loader changed on its way."""
        self._binds = binds
        self._materializer = Materializer(lambda weight: weight, kernels_on(torch.device("cpu"), dtype))
        layers: list[Any] = [module for module in model.modules() if linear.is_linear(module)]
        owners = collections.Counter(_address(one) for _, one in model.named_parameters(remove_duplicate=False))
        self._layers = {_address(one.weight): one for one in layers if owners[_address(one.weight)] == 1}
        self._parts: dict[Any, dict[int, Matrix]] = collections.defaultdict(dict)
        self._current: tuple[str, Tensor] | None = None

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The same weights, for the loader."""
        for name, tensor in weights:
            if tensor.ndim == 2:
                self.placements[name] = []
                self._current = (name, tensor)
            yield name, tensor
            self._current = None

    def finish(self) -> None:
        """Completes the layers of which only some outputs were quantized."""
        for layer in list(self._parts):
            self._complete(layer)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and isinstance(args[1], Tensor) and self._takes(*args[:2]):
            return args[0]
        return func(*args, **kwargs or {})

    def _takes(self, target: Tensor, source: Tensor) -> bool:
        layer = self._layers.get(_address(target))
        if layer is None or target.shape != source.shape or not (place := _place_in(target, layer.weight.shape)):
            return False
        outputs, inputs = place
        if len(inputs) != layer.weight.shape[1]:
            return False
        self._note(layer, outputs.start, source)
        if not self._binds:
            return False
        if isinstance(source, QuantizedWeight):
            return self._bind_quantized(layer, outputs.start, source)
        if not memory.is_borrowed(source):
            return False
        if source.shape == layer.weight.shape and source.dtype == target.dtype:
            del self._layers[_address(target)]
            layer.weight.data = source
        else:
            target.copy_(source)
            memory.give_back(source)
        return True

    def _note(self, layer: Any, first_output: int, source: Tensor) -> None:
        if self._current is None:
            return
        name, whole = self._current
        if _backing(source) == _backing(whole) and (place := _place_in(source, whole.shape, whole.storage_offset())):
            self.placements[name].append(Placement(layer, first_output, tuple(whole.shape), *place))

    def _bind_quantized(self, layer: Any, first_output: int, source: QuantizedWeight) -> bool:
        place = _place_in(source, source.whole_shape)
        if place is None or place[1].start % GROUP:
            return False
        rows, columns = place
        self._parts[layer][first_output] = self._materializer.read(source.stored.rows(rows.start, rows.stop), columns)
        for read in source.stored.sources:
            memory.give_back(read)
        if sum(len(part.weight) for part in self._parts[layer].values()) == len(layer.weight):
            self._complete(layer)
        return True

    def _complete(self, layer: Any) -> None:
        """The parameter stays the same object, since loaders hold on to it."""
        weight = layer.weight.data
        matrices = []
        end = 0
        for first, part in sorted(self._parts.pop(layer).items(), key=lambda item: item[0]):
            matrices += [Matrix(weight[end:first].clone()), part]
            end = first + len(part.weight)
        matrices.append(Matrix(weight[end:].clone()))
        layer.atom_matrices = [matrix for matrix in matrices if len(matrix.weight)]
        del self._layers[_address(weight)]
        layer.weight.data = linear.released(weight).data


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _backing(tensor: Tensor) -> int:
    return id(tensor.stored) if isinstance(tensor, QuantizedWeight) else _address(tensor)


def _place_in(view: Tensor, shape: Sequence[int], offset: Any = 0) -> tuple[range, range] | None:
    """The rows and columns that a view has of a contiguous matrix which starts at `offset`, if it is a rectangle."""
    if view.ndim != 2 or view.stride() != (shape[1], 1):
        return None
    row, column = divmod(view.storage_offset() - offset, shape[1])
    is_inside = 0 <= row <= shape[0] - len(view) and column + view.shape[1] <= shape[1]
    return (range(row, row + len(view)), range(column, column + view.shape[1])) if is_inside else None
