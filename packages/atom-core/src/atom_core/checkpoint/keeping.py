"""After binding, a model's weights are whole views of the files. Each module then keeps only its rank's part."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from atom_core.checkpoint.arena import Arena
from atom_core.errors import CheckpointError
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import GROUP, Encoding, Matrix
from atom_core.settings import Settings


class Keeper:
    """Makes tensors a model's own, by `adopt`, and counts their bytes. A tied one is adopted once."""

    def __init__(self, adopt: Callable[[Tensor], Tensor], kernels: Kernels) -> None:
        settings = Settings.from_environment()
        self._adopt, self._kernels, self._copies = adopt, kernels, settings.huge_pages
        self._bits = settings.quantize and int(settings.quantize.removeprefix("int"))
        self._arena = Arena()
        # Holding the storage keeps its identity from being used again.
        self._kept: dict[Hashable, tuple[object, Tensor]] = {}
        self.bytes = 0

    def tensor(self, part: Tensor) -> Tensor:
        storage = part.untyped_storage()
        key = (id(storage), part.storage_offset(), part.shape, part.stride())
        if key not in self._kept:
            own = self._adopt(part.detach())
            self._kept[key] = storage, self._empty(own, own.shape, own.dtype).copy_(own) if self._copies else own
            self.bytes += part.nbytes
        return self._kept[key][1]

    @contextlib.contextmanager
    def untied(self) -> Iterator[None]:
        """Tensors kept inside this are not held on to, so a back end that replaces them frees their memory."""
        earlier, self._kept = self._kept, {}
        yield
        self._kept = earlier

    def matrix(self, part: Matrix, least_bits: int = 4) -> Matrix:
        """Quantized if the user asks for that, unless it already is, or it needs more than 8 bits."""
        if not self._bits or part.encoding is not Encoding.PLAIN or least_bits > 8:
            self._kernels.prepare(kept := part.map(self.tensor))
            return kept
        weight, bits = self._adopt(part.weight.detach()), max(self._bits, least_bits)
        rows, columns = weight.shape
        scales = self._empty(weight, (rows, -(-columns // GROUP)), torch.float16)
        values = self._empty(weight, (rows, scales.shape[1] * GROUP * bits // 8), torch.uint8)
        self.bytes += scales.nbytes + values.nbytes
        if not weight.is_meta:
            self._kernels.quantize(values, scales, weight, bits)
            if not scales.isfinite().all():
                raise CheckpointError(
                    "ATOM_QUANTIZE cannot take this model: it has weights too large for float16 scales, or not finite. "
                    "Unset ATOM_QUANTIZE."
                )
        encoding = Encoding.OFFSET_INT4 if bits == 4 else Encoding.OFFSET_INT8
        return Matrix(
            values, None if part.bias is None else self.tensor(part.bias), scales, None, encoding, columns, 1, GROUP
        )

    def _empty(self, beside: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._arena.empty(shape, dtype) if beside.is_cpu else beside.new_empty(shape, dtype=dtype)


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
