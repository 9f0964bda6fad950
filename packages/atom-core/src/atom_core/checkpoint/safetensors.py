"""Where each tensor lies in a checkpoint's files, from their headers alone.

The safetensors library gives no offsets, and its errors name neither the file nor the tensor.
"""

import contextlib
import gc
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from atom_core.checkpoint import limits
from atom_core.checkpoint.files import locate, read_index, refuse_lora, weight_files
from atom_core.checkpoint.json_files import invalid_json, opened, too_large
from atom_core.checkpoint.names import SINGLE_FILE
from atom_core.errors import CheckpointError, cannot_load
from atom_core.kernels.matrix import Matrix

_LENGTH_BYTES = 8
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(slots=True)
class StoredTensor:
    """A tensor in a file. `offset` counts bytes from the file's start."""

    name: str
    file: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    restorers: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = field(default=(), kw_only=True)
    """They undo, in turn, what a converter did to the values."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def restored(self, values: torch.Tensor) -> torch.Tensor:
        for restore in self.restorers:
            values = restore(values)
        return values


@dataclass(slots=True)
class BlockTensor(StoredTensor):
    """A quantized tensor of a GGUF file, as rows of bytes."""

    kind: str
    columns: int
    matrix_restorers: tuple[Callable[[Matrix], Matrix], ...] = ()
    """The same for the matrix that the bytes stand for, when it is read."""
    global_scale: float = 1.0
    """NVFP4's factor for the whole matrix."""


@dataclass(slots=True)
class DerivedTensor(StoredTensor):
    """A tensor that a file holds only in another form. It is made from views of its `sources` when it is bound."""

    sources: tuple[StoredTensor, ...]
    derive: Callable[..., torch.Tensor]


_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct):
    """What a header says of one tensor."""

    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=limits.AXES)]
    data_offsets: tuple[_Size, _Size]


class _Name(str):
    """A key of a header. msgspec asks a hook for each value of a type that it does not know."""


_ENTRY_DECODER = msgspec.json.Decoder(_Entry)


def read_headers(folder: Path, single_file: str = SINGLE_FILE) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, by its stored name."""
    refuse_lora(folder)
    weight_map = read_index(folder, single_file)
    paths = [folder / file for file in weight_files(folder, weight_map, single_file)]
    _check_limits(folder, paths)
    copies = (tensor for path in paths for tensor in read_header(path).values())
    with _collector_paused():
        return _one_copy_each(folder, copies, weight_map)


def _check_limits(folder: Path, paths: Iterable[Path]) -> None:
    """Before any header is parsed, which takes far longer than reading it."""
    num_bytes = 0
    num_tensors = 0
    for path in paths:
        header, _ = _read_header_bytes(path)
        num_bytes += len(header)
        num_tensors += header.count(b"data_offsets")
        if num_bytes > limits.HEADER_BYTES:
            raise too_large(str(folder), num_bytes, "or more bytes of headers", limits.HEADER_BYTES)
        if num_tensors > limits.TENSORS:
            raise too_large(str(folder), num_tensors, "or more tensors", limits.TENSORS)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Headers make millions of objects and no cycles, and collecting would take longer than parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _one_copy_each(
    folder: Path, copies: Iterable[StoredTensor], weight_map: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Between copies of a tensor in several files, the index decides."""
    tensors: dict[str, StoredTensor] = {}
    later_copies = []
    for tensor in copies:
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            later_copies.append(tensor)
    for tensor in later_copies:
        if tensor.file == folder / weight_map.get(tensor.name, ""):
            tensors[tensor.name] = tensor
    for tensor in later_copies:
        chosen = tensors[tensor.name]
        if chosen.file != folder / weight_map.get(tensor.name, ""):
            raise cannot_load(
                f"{tensor.name} is stored twice, in {chosen.file} and in {tensor.file}, and no index says which to use",
                "Move the outdated files out of the folder, or name the right one in the index.",
            )
    return tensors


def headers_without_weights(model: str) -> dict[str, StoredTensor]:
    """For a hub repository that is not in the cache, only the start of each file is fetched."""
    folder = locate(model, weights=False)
    weight_map = read_index(folder)
    is_cached = all((folder / file).exists() for file in set(weight_map.values()) or [SINGLE_FILE])
    if is_cached or os.path.isdir(os.path.expanduser(model)):
        return read_headers(folder)
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model).files_metadata
    except Exception as error:
        raise _not_fetched(model, error) from error
    return _one_copy_each(folder, _fetched_tensors(folder, files), weight_map)


def fetch_headers(repository: str, part: str, single_files: Iterable[str]) -> dict[str, StoredTensor]:
    """Of one part of a pipeline on the hub, which has one of `single_files` or shards of it."""
    from huggingface_hub import list_repo_files, parse_safetensors_file_metadata

    stems = "|".join(re.escape(Path(file).stem) for file in single_files)
    try:
        listed = list_repo_files(repository)
        prefix = f"{part}/" if any(file.startswith(f"{part}/") for file in listed) else ""
        weights = re.compile(rf"{re.escape(prefix)}({stems})(-\d+-of-\d+)?\.safetensors")
        files = {file: parse_safetensors_file_metadata(repository, file) for file in filter(weights.fullmatch, listed)}
    except Exception as error:
        raise _not_fetched(repository, error) from error
    if not files:
        raise cannot_load(f"{repository} has no safetensors weights for its {part}")
    return {tensor.name: tensor for tensor in _fetched_tensors(Path(repository), files)}


def _fetched_tensors(folder: Path, headers: Mapping[str, Any]) -> Iterator[StoredTensor]:
    for file, header in headers.items():
        for name, entry in header.tensors.items():
            yield _parse_entry(name, msgspec.json.encode(vars(entry)), folder / file, 0)


def _not_fetched(model: str, error: Exception) -> CheckpointError:
    return cannot_load(
        f"fetching the safetensors headers of {model} failed: {error}", "Download the model, and give its folder."
    )


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one file, which they must fill exactly."""
    content, size = _read_header_bytes(path)
    entries = _split_header(content, f"the header of {path}")
    start = _LENGTH_BYTES + len(content)
    tensors = {name: _parse_entry(name, entry, path, start) for name, entry in entries.items()}
    end = start
    for offset, num_bytes, name in sorted((tensor.offset, tensor.bytes, name) for name, tensor in tensors.items()):
        if offset != end:
            raise cannot_load(f"{path} is corrupt: {name} does not start where the tensor before it ends")
        end += num_bytes
    if size < end:
        raise cannot_load(f"{path} is truncated: it has {size} bytes of the {end} that its header describes")
    if size > end:
        raise cannot_load(f"{path} is corrupt: it has {size} bytes, but its header describes only {end}")
    return tensors


def _read_header_bytes(path: Path) -> tuple[bytes, int]:
    """The header's JSON, and the size of the whole file."""
    with opened(path) as (file, size):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > limits.HEADER_BYTES:
            raise cannot_load(
                f"{path} is not a safetensors file, or not a sound one: "
                f"its header would take {length} bytes, and ATOM reads at most {limits.HEADER_BYTES}"
            )
        if _LENGTH_BYTES + length > size:
            raise cannot_load(f"{path} is truncated: it ends inside its header, after {size} bytes")
        return file.read(length), size


def _split_header(content: bytes, origin: str) -> dict[str, msgspec.Raw]:
    """Each tensor's entry, still unparsed. The metadata is skipped, so however large it is, it takes no memory."""
    names_before = itertools.count()

    def count_name(kind: type, name: str) -> _Name:
        if (count := next(names_before)) > limits.TENSORS:
            raise too_large(origin, count, "or more tensors", limits.TENSORS)
        return _Name(name)

    try:
        entries = msgspec.json.decode(content, type=dict[_Name, msgspec.Raw], dec_hook=count_name)
    except msgspec.ValidationError as error:
        raise cannot_load(f"{origin} must hold a JSON object") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid_json(origin, error) from error
    return {str(name): entry for name, entry in entries.items() if name != "__metadata__"}


def _parse_entry(name: str, encoded: bytes | msgspec.Raw, path: Path, start: int) -> StoredTensor:
    if len(encoded) > limits.ENTRY_BYTES:  # msgspec builds a list before it checks its length
        raise _malformed(name, path)
    try:
        entry = _ENTRY_DECODER.decode(encoded)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _malformed(name, path) from None
    if entry.dtype not in _DTYPES:
        raise cannot_load(
            f"{name} in {path} has the type {entry.dtype}, which ATOM does not support",
            "Use the model's unquantized checkpoint.",
        )
    begin, end = entry.data_offsets
    tensor = StoredTensor(name, path, start + begin, _DTYPES[entry.dtype], entry.shape)
    if tensor.bytes != end - begin:
        raise _malformed(name, path)
    return tensor


def _malformed(name: str, path: Path) -> CheckpointError:
    return cannot_load(f"{path} is corrupt: the header's entry for {name} is malformed")
