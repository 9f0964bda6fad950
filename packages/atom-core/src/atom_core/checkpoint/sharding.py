"""The last part of loading. Weights are by now whole views of the files, and each module takes its rank's shard."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atom_core.checkpoint.arena import Arena
from atom_core.errors import CheckpointError
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import GROUP, Encoding, Matrix
from atom_core.settings import Settings


class _Materialized(NamedTuple):
    source: torch.UntypedStorage
    """Held, so that its identity is not used again."""
    tensor: Tensor


class Materializer:
    """Turns shards into the tensors that a model computes from, and counts their bytes.

    `materialize` puts a shard on the model's device, which on a CPU leaves it in its file. A tied weight is done once.
    """

    def __init__(self, materialize: Callable[[Tensor], Tensor], kernels: Kernels) -> None:
        settings = Settings.from_environment()
        self.bytes = 0
        self._materialize = materialize
        self._kernels = kernels
        self._huge_pages = settings.huge_pages
        self._quantize_bits = int(settings.quantize.removeprefix("int")) if settings.quantize else None
        self._arena = Arena()
        self._done: dict[Hashable, _Materialized] = {}

    def tensor(self, shard: Tensor) -> Tensor:
        storage = shard.untyped_storage()
        key = (id(storage), shard.storage_offset(), shard.shape, shard.stride())
        if key not in self._done:
            tensor = self._materialize(shard.detach())
            if self._huge_pages:
                tensor = self._empty(tensor, tensor.shape, tensor.dtype).copy_(tensor)
            self._done[key] = _Materialized(storage, tensor)
            self.bytes += shard.nbytes
        return self._done[key].tensor

    @contextlib.contextmanager
    def not_retaining(self) -> Iterator[None]:
        """Tensors made inside this are not held on to, so a back end that replaces them frees their memory."""
        earlier = self._done
        self._done = {}
        yield
        self._done = earlier

    def matrix(self, shard: Matrix, min_bits: int = 4) -> Matrix:
        """Quantized if the user asks for that, to at least `min_bits`. With 16 it stays as stored."""
        if self._quantize_bits and shard.encoding is Encoding.PLAIN and min_bits <= 8:
            return self._quantize(shard, max(self._quantize_bits, min_bits))
        matrix = shard.map(self.tensor)
        self._kernels.prepare(matrix)
        return matrix

    def _quantize(self, shard: Matrix, bits: int) -> Matrix:
        weight = self._materialize(shard.weight.detach())
        out_features, in_features = weight.shape
        num_groups = -(-in_features // GROUP)
        scales = self._empty(weight, (out_features, num_groups), torch.float16)
        values = self._empty(weight, (out_features, num_groups * GROUP * bits // 8), torch.uint8)
        self.bytes += scales.nbytes + values.nbytes
        if not weight.is_meta:
            self._kernels.quantize(values, scales, weight, bits)
            if not scales.isfinite().all():
                raise CheckpointError(
                    "ATOM_QUANTIZE cannot take this model: it has weights too large for float16 scales, or not finite. "
                    "Unset ATOM_QUANTIZE."
                )
        return Matrix(
            weight=values,
            bias=None if shard.bias is None else self.tensor(shard.bias),
            scales=scales,
            encoding=Encoding.OFFSET_INT4 if bits == 4 else Encoding.OFFSET_INT8,
            columns=in_features,
            block_columns=GROUP,
        )

    def _empty(self, beside: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._arena.empty(shape, dtype) if beside.is_cpu else beside.new_empty(shape, dtype=dtype)


class ShardedModule(nn.Module):
    """A module that computes from something other than its whole parameters."""

    def shard(self, materializer: Materializer) -> None:
        """Replaces the whole weights with this rank's part of them."""
        raise NotImplementedError


def shard_parameter(module: nn.Module, name: str, materializer: Materializer, rows: range | None = None) -> None:
    """Replaces a parameter with these rows of it, by default all."""
    whole = module.get_parameter(name)
    shard = whole if rows is None else whole[rows.start : rows.stop]
    setattr(module, name, nn.Parameter(materializer.tensor(shard), requires_grad=False))


def shard_model(model: nn.Module, materializer: Materializer) -> None:
    """Shards every module. Those that do not say how are replicated on all ranks."""
    for module in list(model.modules()):
        if isinstance(module, ShardedModule):
            module.shard(materializer)
        else:
            for name, _ in list(module.named_parameters(recurse=False)):
                shard_parameter(module, name, materializer)
