"""Where each tensor lies in a checkpoint's files, from their headers alone.

The safetensors library gives no offsets, and its errors name neither the file nor the tensor.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from atom_core.checkpoint.files import SINGLE_FILE, parse_json, read_index
from atom_core.errors import CheckpointError

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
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


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_headers(folder: Path, single_file: str = SINGLE_FILE) -> dict[str, StoredTensor]:
    # transformers also prefers the single file, when a folder has both.
    if (folder / single_file).exists():
        return read_header(folder / single_file)
    index = f"{single_file}.index.json"
    if not (folder / index).exists():
        raise CheckpointError(f"{folder} has neither {single_file} nor {index}. ATOM reads only safetensors weights.")

    files = sorted(set(read_index(folder / index).values()))
    if missing := [file for file in files if not (folder / file).exists()]:
        raise CheckpointError(f"{folder} lacks {', '.join(missing)}, which {index} lists.")
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in read_header(folder / file).items():
            if name in tensors:
                raise CheckpointError(f"{name} is stored twice, in {tensors[name].file} and in {tensor.file}.")
            tensors[name] = tensor
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(_LENGTH_BYTES)
            start = _LENGTH_BYTES + int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            if start > _LONGEST_HEADER:
                raise CheckpointError(f"{path} is not a safetensors file: its header would take {start} bytes.")
            if start > size:
                raise CheckpointError(f"{path} is truncated: it ends inside its header, after {size} bytes.")
            header = parse_json(file.read(start - _LENGTH_BYTES), f"The header of {path}")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error

    header.pop("__metadata__", None)
    tensors = {name: _parse_entry(name, entry, path, start) for name, entry in header.items()}
    end = start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.bytes)):
        if tensor.offset != end:
            raise CheckpointError(f"{path} is corrupt: {tensor.name} does not start where the tensor before it ends.")
        end += tensor.bytes
    if size < end:
        raise CheckpointError(f"{path} is truncated: it has {size} bytes of the {end} that its header describes.")
    if size > end:
        raise CheckpointError(f"{path} is corrupt: it has {size} bytes, but its header describes only {end}.")
    return tensors


def _parse_entry(name: str, entry: Any, path: Path, start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if dtype not in _DTYPES:
                raise CheckpointError(f"{name} in {path} has the type {dtype}, which ATOM does not support.")
            tensor = StoredTensor(name, path, start + begin, _DTYPES[dtype], tuple(shape))
            if tensor.bytes == end - begin:
                return tensor
    raise CheckpointError(f"{path} is corrupt: the header's entry for {name} is malformed.")
