"""The last part of loading. Weights are by now whole views of the files, and each module takes its rank's shard."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atom_core import machine
from atom_core.checkpoint.arena import Allocator, Arena
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.errors import CheckpointError, NoRoomError
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import Kernels
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import GROUP, Matrix
from atom_core.kernels.reference.dequantize import dequantize
from atom_core.runtime.budget import MORE_ROOM
from atom_core.settings import Settings

_BYTES_BETWEEN_TRIMS = 8 << 20


class _Materialized(NamedTuple):
    source: torch.UntypedStorage
    """Held, so that its identity is not used again."""
    tensor: Tensor


class Materializer:
    """Turns shards into the tensors that a model computes from, and counts their bytes.

    `materialize` puts a shard on the model's device, which on a CPU leaves it in its file. A tied weight is done once.
    A shard that was only read to make something else gives its pages back to the `files`.
    Formats are unpacked on the CPU, by the kernels' own layout unless another is given as the `converter`.
    It raises NoRoomError before its copies would take more bytes than there is `room` for.
    """

    def __init__(
        self,
        materialize: Callable[[Tensor], Tensor],
        kernels: Kernels,
        files: MappedFiles | None = None,
        converter: MemoryLayout | None = None,
        room: int | None = None,
    ) -> None:
        settings = Settings.from_environment()
        self.bytes = 0
        self.mapped_bytes = 0  # the part of those that stays in the files
        self.room = room
        self._is_paging = False
        self._bytes_at_trim = 0
        self._materialize = materialize
        self._kernels = kernels
        self._files = files or MappedFiles()
        self._converter = converter or kernels.layout
        self._is_for_cpu = converter is None
        # A file's pages lie on the node of whoever read them first. A copy lies on the node that makes it.
        self._copies_weights = settings.huge_pages or machine.ranks_divide_nodes()
        self._quantize_bits = int(settings.quantize.removeprefix("int")) if settings.quantize else None
        self._arena: Allocator = Arena()
        self._staging = Arena()  # for one quantized matrix at a time, on its way to the other
        self._done: dict[Hashable, _Materialized] = {}

    @property
    def files(self) -> MappedFiles:
        return self._files

    def placing_in(self, allocator: Allocator) -> "Materializer":
        """Another, which counts from zero and takes all that does not stay in the files from the `allocator`."""
        other = copy.copy(self)
        other.bytes = other.mapped_bytes = 0
        other.room = None
        other._is_paging = True
        other._arena = allocator
        other._done = {}
        return other

    def sources(self, stored: LazyMatrix) -> Sequence[Tensor]:
        """What `read` would read."""
        return stored.sources or stored.read(self._converter).tensors

    def tidy(self) -> None:
        """Gives back the memory that conversions have left behind."""
        self._bytes_at_trim = self.bytes
        machine.trim_heap()
        self._files.release_neighbours()

    def tensor(self, shard: Tensor) -> Tensor:
        storage = shard.untyped_storage()
        key = (id(storage), shard.storage_offset(), shard.shape, shard.stride())
        if key not in self._done:
            tensor = self._materialize(shard.detach())
            if self._copies_weights or (self._is_paging and not self._files.holds(tensor)):
                tensor = self._in_huge_pages(tensor)
            self._done[key] = _Materialized(storage, tensor)
            self.bytes += shard.nbytes
            if self._files.holds(tensor):
                self.mapped_bytes += shard.nbytes
        return self._done[key].tensor

    def narrowed(self, weight: Tensor) -> Tensor:
        """A float16 copy of a float32 weight in a file, if that holds the very same numbers. Otherwise the weight."""
        stays_in_file = self._is_for_cpu and self._files.holds(weight) and not self._quantize_bits
        if not stays_in_file or weight.dtype != torch.float32:
            return weight
        narrow = weight.half()
        if not torch.equal(narrow.float(), weight):
            return weight
        self._files.release(weight)
        return narrow

    @contextlib.contextmanager
    def not_retaining(self) -> Iterator[None]:
        """Tensors made inside this are not held on to, so a back end that replaces them frees their memory."""
        earlier = self._done
        self._done = {}
        yield
        self._done = earlier

    def read(
        self,
        stored: LazyMatrix,
        columns: range,
        min_bits: int = 4,
        keep_rows: bool = False,
        encoder_dtype: torch.dtype | None = None,
    ) -> Matrix:
        """As `matrix`, for these inputs of a stored one."""
        self._require_room(2 * sum(source.nbytes for source in stored.sources))  # unpacked, and then repacked
        shard = stored.inputs(columns, self._converter)
        if not stored.sources:
            return self.matrix(shard, min_bits, keep_rows, encoder_dtype=encoder_dtype)
        if keep_rows and shard.order is not None:  # no op reads such rows transposed
            shard = Matrix(dequantize(shard).to(self._converter.dequantized_dtype), shard.bias)
        with self.not_retaining():
            matrix = self.matrix(shard.map(self._alone), min_bits, keep_rows, encoder_dtype=encoder_dtype)
        for source in stored.sources:
            self._files.release(source)
        if self.bytes - self._bytes_at_trim > _BYTES_BETWEEN_TRIMS and not self._is_paging:
            self.tidy()
        return matrix

    def read_joined(
        self, parts: Sequence[LazyMatrix], heights: Sequence[int], columns: range, min_bits: int
    ) -> Matrix | None:
        """As `read`, for several of these `heights` that meet the same input. None unless the back end joins them."""
        joined = self._kernels.layout.join(part.inputs(columns, self._converter) for part in parts)
        if joined is None:
            return None
        with self.not_retaining():
            return self.matrix(joined, min_bits, heights=heights)

    def _alone(self, tensor: Tensor) -> Tensor:
        """A view of a converted tensor would keep all of it alive."""
        is_part = not self._files.holds(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()
        return self._copied(tensor.new_empty(tensor.shape), tensor) if is_part else tensor

    def matrix(
        self,
        shard: Matrix,
        min_bits: int = 4,
        keep_rows: bool = False,
        heights: Sequence[int] = (),
        encoder_dtype: torch.dtype | None = None,
    ) -> Matrix:
        """Quantized if the user asks for that, to at least `min_bits`, and in the layout that the kernels want.

        With 16 bits it is not quantized. With `keep_rows` its rows stay beside any repacked copy.
        If it was joined from parts of these `heights`, each is quantized as it would be alone.
        An encoder gives the dtype of its inputs. Arithmetic bounds its speed, so its floats may be repacked too.
        """
        bias = None if shard.bias is None else self.tensor(shard.bias)
        matrix = shard._replace(bias=None)
        keep = self.tensor
        if self._quantize_bits and shard.encoding is Encoding.PLAIN and min_bits <= 8:
            matrix = self._quantize(shard.weight, max(self._quantize_bits, min_bits), heights or [len(shard.weight)])
            keep = self._keep_quantized
        elif encoder_dtype and shard.encoding is Encoding.PLAIN:
            matrix = self._for_encoding(matrix, encoder_dtype)
        packed = self._repack(matrix)
        matrix = matrix.map(keep) if packed is None or keep_rows else matrix.without_rows()
        matrix = matrix._replace(bias=bias, packed=packed)
        self._kernels.layout.prepare(matrix)
        return matrix

    def _quantize(self, shard: Tensor, bits: int, heights: Sequence[int]) -> Matrix:
        encoding = self._kernels.layout.encoding_for(bits)
        weight = self._materialize(shard.detach())
        out_features, in_features = weight.shape
        num_groups = -(-in_features // GROUP)
        self._staging.rewind()
        empty = self._staging.empty if weight.is_cpu else weight.new_empty
        scales = empty((out_features, num_groups), dtype=torch.float16)
        values = empty((out_features, num_groups * GROUP * bits // 8), dtype=torch.uint8)
        if not weight.is_meta:
            parts = (tensor.split_with_sizes(heights) for tensor in (values, scales, weight))
            for part_values, part_scales, part_weight in zip(*parts, strict=True):
                self._kernels.quantize(part_values, part_scales, part_weight, encoding)
            self._files.release(shard)
            if not scales.sum(dtype=torch.float32).isfinite():  # far cheaper than testing each
                raise CheckpointError(
                    "ATOM_QUANTIZE cannot take this model: it has weights too large for float16 scales, or not finite. "
                    "Unset ATOM_QUANTIZE."
                )
        return Matrix(weight=values, scales=scales, encoding=encoding, columns=in_features, block_columns=GROUP)

    def _for_encoding(self, plain: Matrix, dtype: torch.dtype) -> Matrix:
        """With its `columns` if the back end would repack it. Repacked bfloat16 meets only its own dtype."""
        wanted = plain._replace(columns=plain.weight.shape[1])
        suits_inputs = plain.weight.dtype != torch.bfloat16 or dtype == torch.bfloat16
        return wanted if suits_inputs and self._kernels.layout.packed_size(wanted) else plain

    def _keep_quantized(self, shard: Tensor) -> Tensor:
        self.bytes += shard.nbytes
        return self._in_huge_pages(shard)

    def _repack(self, matrix: Matrix) -> Tensor | None:
        size = self._kernels.layout.packed_size(matrix)
        if not size:
            return None
        self._require_room(size)
        packed = self._arena.empty((size,), torch.uint8)
        self._kernels.layout.repack(matrix._replace(packed=packed))
        self.bytes += size
        for tensor in matrix.tensors:
            self._files.release(tensor)
        return packed

    def _in_huge_pages(self, tensor: Tensor) -> Tensor:
        self._require_room(tensor.nbytes)
        return self._copied(self._arena.empty(tensor.shape, tensor.dtype), tensor) if tensor.is_cpu else tensor

    def _require_room(self, size: int) -> None:
        if self.room is not None and self.bytes - self.mapped_bytes + size > self.room:
            raise NoRoomError(
                f"The weights do not fit: the memory has room for {machine.format_bytes(self.room)} of them. "
                f"ATOM pages only routed experts, and needs room for the rest and for one layer's experts. {MORE_ROOM}"
            )

    def _copied(self, out: Tensor, tensor: Tensor) -> Tensor:
        self._converter.copy(out, tensor)
        return out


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


def shard_modules(modules: Iterable[nn.Module], materializer: Materializer) -> None:
    """Shards each, without its children. Those that do not say how are replicated on all ranks."""
    for module in modules:
        if isinstance(module, ShardedModule):
            module.shard(materializer)
        else:
            for name, _ in list(module.named_parameters(recurse=False)):
                shard_parameter(module, name, materializer)
