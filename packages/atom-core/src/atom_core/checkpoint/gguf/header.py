"""The metadata of a GGUF file, and where its tensors lie.

The gguf package's reader takes many seconds over a vocabulary, and believes any count that a damaged file gives it.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from atom_core.checkpoint import limits
from atom_core.checkpoint.json_files import opened, too_large
from atom_core.errors import CheckpointError, cannot_load

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_AXES = 4
_LENGTH = struct.Struct("<Q")
_NUMBER_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


class TensorInfo(NamedTuple):
    """`shape` has its innermost axis last, and `offset` counts bytes from the file's start."""

    file: Path
    kind: str
    shape: tuple[int, ...]
    offset: int
    row_bytes: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    """Of one file, or of all the parts of a split one."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """A value of the metadata. Without a default it must be there."""
        value = self.metadata.get(key, default)
        if value is None:
            raise cannot_load(f"{self.path} lacks {key}")
        if type(value) is not kind:
            raise corrupt(self.path, f"{key} is not of the type {kind.__name__}")
        return value

    def get_list(self, key: str, kind: type) -> list[Any]:
        values: list[Any] = self.get(key, list)
        if values and type(values[0]) is not kind:
            raise corrupt(self.path, f"{key} is not a list of {kind.__name__}")
        return values

    def floats(self, name: str, max_count: int) -> tuple[float, ...]:
        """The values of a tensor that is only a short list."""
        stored = self.tensors.get(name)
        if stored is None:
            raise cannot_load(f"{self.path} lacks {name}")
        if stored.kind != "F32" or len(stored.shape) != 1 or stored.shape[0] > max_count:
            raise corrupt(stored.file, f"{name} is not a short list of float32")
        with stored.file.open("rb") as file:
            file.seek(stored.offset)
            return struct.unpack(f"<{stored.shape[0]}f", file.read(stored.bytes))


def corrupt(path: Path, cause: str) -> CheckpointError:
    """The refusal of a file that contradicts itself or the format."""
    return cannot_load(f"{path} is corrupt: {cause}")


def parts_of(path: Path) -> list[Path]:
    """All the files of a split model, given any one of them."""
    part = _PART.fullmatch(path.name)
    if part is None or not 0 < int(part["count"]) <= limits.SHARDS:
        return [path]
    numbers = range(1, int(part["count"]) + 1)
    return [path.with_name(f"{part['stem']}-{number:05}-of-{part['count']}.gguf") for number in numbers]


def read_header(path: Path) -> Header:
    """Raises CheckpointError for a file that is cut, inconsistent or incomplete."""
    paths = parts_of(path)
    if missing := [part.name for part in paths if not part.exists()]:
        raise cannot_load(f"{path.parent} lacks {', '.join(missing[:5])}", "Put all the parts into one folder.")
    first = _read_part(paths[0])
    if (count := first.get("split.count", int, 1) or 1) != len(paths):
        raise cannot_load(
            f"{path} is one of {count} parts, which its name does not say",
            f"Give the parts their own names again, such as model-00001-of-{count:05}.gguf.",
        )
    tensors = dict(first.tensors)
    for number, part in enumerate(map(_read_part, paths[1:]), start=1):
        if part.get("split.no", int) != number or not tensors.keys().isdisjoint(part.tensors):
            raise cannot_load(f"{part.path} is not part {number + 1} of the same model as {first.path}")
        tensors |= part.tensors
    if len(paths) > 1 and len(tensors) != first.get("split.tensors.count", int):
        raise cannot_load(f"the parts of {first.path} do not all come from the same model")
    return Header(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Header:
    with opened(path) as (file, size):
        reader = _Reader(path, file, size)
        num_tensors, num_keys = reader.counts()
        metadata = _unique(path, [reader.entry() for _ in range(num_keys)])
        tensors = _unique(path, [reader.tensor() for _ in range(num_tensors)])
    alignment = Header(path, metadata, {}).get("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
    if alignment <= 0:
        raise corrupt(path, f"its alignment is {alignment}")
    start = reader.position + -reader.position % alignment

    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset != end + -end % alignment:
            raise corrupt(path, f"{name} does not start where the tensor before it ends")
        end = tensor.offset + tensor.bytes
    if tensors and size < start + end:
        raise cannot_load(f"{path} is truncated: it has {size} bytes of the {start + end} that its header describes")
    if size > start + end + -end % alignment:
        raise corrupt(path, f"it has {size} bytes, but its header describes only {start + end}")
    return Header(path, metadata, {name: one._replace(offset=start + one.offset) for name, one in tensors.items()})


def _unique(path: Path, entries: list[tuple[str, Any]]) -> dict[str, Any]:
    by_name = dict(entries)
    if len(by_name) < len(entries):
        raise corrupt(path, "its header has one name twice")
    return by_name


class _Reader:
    """Checks each length and count before it is used."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.position = 0
        self._path = path
        self._file = file
        self._size = size
        self._num_items = 0

    def counts(self) -> tuple[int, int]:
        """The start of the file: how many tensors and how many keys it has."""
        if self._size < len(_MAGIC) or self._bytes(len(_MAGIC)) != _MAGIC:
            raise cannot_load(f"{self._path} is not a GGUF file")
        if (version := self._number("I")) not in _VERSIONS:
            raise cannot_load(f"{self._path} has version {version} of GGUF, and ATOM reads 2 and 3, little-endian")
        num_tensors = self._number("Q")
        num_keys = self._number("Q")
        if num_tensors + num_keys > limits.GGUF_ENTRIES:
            raise too_large(str(self._path), num_tensors + num_keys, "tensors and keys", limits.GGUF_ENTRIES)
        return num_tensors, num_keys

    def entry(self) -> tuple[str, Any]:
        key = self._text()
        kind = self._number("I")
        if kind != GGUFValueType.ARRAY:
            return key, self._values(key, kind, count=1)[0]
        kind = self._number("I")
        return key, self._values(key, kind, count=self._number("Q"))

    def tensor(self) -> tuple[str, TensorInfo]:
        name = self._text()
        rank = self._number("I")
        if not 0 < rank <= _MAX_AXES:
            raise corrupt(self._path, f"{name} has {rank} axes")
        shape = self._numbers("Q", rank)[::-1]
        type_number = self._number("I")
        if type_number not in GGML_QUANT_SIZES:
            raise cannot_load(
                f"{name} in {self._path} has the GGML type {type_number}, which ATOM does not know",
                "Use another file of this model, such as its Q4_K_M or Q8_0.",
            )
        kind = GGMLQuantizationType(type_number)
        block_columns, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_columns:
            raise corrupt(self._path, f"{name} has the shape {list(shape)}, which is not whole blocks of {kind.name}")
        return name, TensorInfo(
            self._path, kind.name, shape, self._number("Q"), shape[-1] // block_columns * block_bytes
        )

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        self._num_items += count
        if self._num_items > limits.GGUF_ITEMS:
            raise too_large(str(self._path), self._num_items, "or more items of metadata", limits.GGUF_ITEMS)
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        if kind not in _NUMBER_CODES:
            raise corrupt(self._path, f"{key} has a value of type {kind}")
        return list(self._numbers(_NUMBER_CODES[GGUFValueType(kind)], count))

    def _text(self) -> str:
        (length,) = _LENGTH.unpack(self._bytes(_LENGTH.size))
        try:
            return self._bytes(length).decode()
        except UnicodeDecodeError:
            raise corrupt(self._path, f"the text before byte {self.position} is not UTF-8") from None

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._bytes(layout.size))

    def _bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > self._size:
            raise cannot_load(f"{self._path} is truncated: it ends inside its header, after {self._size} bytes")
        if self.position > limits.HEADER_BYTES:
            raise too_large(str(self._path), self.position, "or more bytes of header", limits.HEADER_BYTES)
        return self._file.read(count)
