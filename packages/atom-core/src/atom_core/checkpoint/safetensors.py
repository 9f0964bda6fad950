"""Where each tensor lies in a checkpoint's files, from their headers alone.

The safetensors library gives no offsets, and its errors name neither the file nor the tensor.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from atom_core.checkpoint.files import SINGLE_FILE, locate, opened, parse_json, weight_files
from atom_core.errors import CheckpointError

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_MOST_TENSORS, _MOST_AXES = 2_000_000, 8
_DOWNLOAD_AGAIN = "If a download was interrupted, run it again."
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
    files, index = weight_files(folder, single_file), f"{single_file}.index.json"
    if (folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{folder} holds a PEFT adapter, which ATOM would not apply. Merge it into its model first."
        )
    if missing := [file for file in files if not os.path.exists(folder / file)]:
        if files == [single_file]:
            raise CheckpointError(f"{folder} has neither {single_file} nor {index}. {_advice(folder)}")
        raise CheckpointError(f"{folder} lacks {', '.join(missing[:5])}, which {index} lists. {_DOWNLOAD_AGAIN}")
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in read_header(folder / file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"{name} is stored twice, in {tensors[name].file} and in {tensor.file}.")
        if len(tensors) > _MOST_TENSORS:
            raise CheckpointError(f"{folder} has too many tensors. ATOM reads at most {_MOST_TENSORS}.")
    return tensors


def _advice(folder: Path) -> str:
    present = {path.suffix: path.name for path in folder.iterdir() if path.exists()}
    if name := present.get(".safetensors"):
        return f"It has {name}: rename that, or restore the index that lists it."
    if name := next(filter(None, map(present.get, (".bin", ".pt", ".pth"))), None):
        return (
            f"{name} is a pickle, which can run code. If you trust it, load the model with transformers "
            "and call save_pretrained, which writes safetensors."
        )
    if ".gguf" in present:
        return "ATOM does not read GGUF. Use the original safetensors, with ATOM_QUANTIZE=int4 to make them small."
    return f"ATOM reads only safetensors weights. {_DOWNLOAD_AGAIN}"


def headers_without_weights(model: str) -> dict[str, StoredTensor]:
    """For a hub repository that is not in the cache, only the start of each file is fetched."""
    folder = locate(model, weights=False)
    if os.path.isdir(os.path.expanduser(model)) or all((folder / file).exists() for file in weight_files(folder)):
        return read_headers(folder)
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model).files_metadata
    except Exception as error:
        raise CheckpointError(f"Cannot fetch the safetensors headers of {model}: {error}") from error
    return {
        name: _parse_entry(name, vars(entry), folder / file, 0)
        for file, header in files.items()
        for name, entry in header.tensors.items()
    }


def read_header(path: Path) -> dict[str, StoredTensor]:
    with opened(path) as (file, size):
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if start > _LONGEST_HEADER:
            raise CheckpointError(f"{path} is not a safetensors file: its header would take {start} bytes.")
        if start > size:
            raise CheckpointError(f"{path} is truncated: it ends inside its header, after {size} bytes.")
        header = parse_json(file.read(start - _LENGTH_BYTES), f"The header of {path}")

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
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if len(
            shape
        ) <= _MOST_AXES and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)):
            if dtype not in _DTYPES:
                raise CheckpointError(f"{name} in {path} has the type {dtype}, which ATOM does not support.")
            tensor = StoredTensor(name, path, start + begin, _DTYPES[dtype], tuple(shape))
            if tensor.bytes == end - begin:
                return tensor
    raise CheckpointError(f"{path} is corrupt: the header's entry for {name} is malformed.")
