"""After binding, a model's weights are whole views of the files. Each module then keeps only its rank's part."""

from collections.abc import Callable, Hashable

from torch import Tensor, nn

from atom_core.kernels.matrix import Matrix


class Keeper:
    """Makes tensors a model's own, by `adopt`, and counts their bytes. A tied one is adopted once."""

    def __init__(self, adopt: Callable[[Tensor], Tensor]) -> None:
        self._adopt = adopt
        # Holding the storage keeps its identity from being used again.
        self._kept: dict[Hashable, tuple[object, Tensor]] = {}
        self.bytes = 0

    def tensor(self, part: Tensor) -> Tensor:
        storage = part.untyped_storage()
        key = (id(storage), part.storage_offset(), part.shape, part.stride())
        if key not in self._kept:
            self._kept[key] = storage, self._adopt(part.detach())
            self.bytes += part.nbytes
        return self._kept[key][1]

    def matrix(self, part: Matrix) -> Matrix:
        return part.map(self.tensor)


class Keeping(nn.Module):
    """A module that keeps something other than its parameters as they are."""

    def keep(self, keeper: Keeper) -> None:
        raise NotImplementedError


def keep_parameter(module: nn.Module, name: str, keeper: Keeper, rows: range | None = None) -> None:
    whole = module.get_parameter(name)
    part = whole if rows is None else whole[rows.start : rows.stop]
    setattr(module, name, nn.Parameter(keeper.tensor(part), requires_grad=False))


def keep_all(model: nn.Module, keeper: Keeper) -> None:
    for module in list(model.modules()):
        if isinstance(module, Keeping):
            module.keep(keeper)
        else:
            for name, _ in list(module.named_parameters(recurse=False)):
                keep_parameter(module, name, keeper)
