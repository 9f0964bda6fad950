"""Writes a model in 4 or 8 bits, as a compressed-tensors checkpoint with a scale for each 32 weights."""

import contextlib
import json
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from atom_core import scratch
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import FORMAT_FILES, locate
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.names import CONFIG, INDEX, SINGLE_FILE
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.safetensors import StoredTensor, read_headers
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import CheckpointError, UnsupportedError
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import GROUP
from atom_core.progress import SILENT, Progress
from atom_core.quantization.rounded import HEAD, bits_by_tensor
from atom_core.standalone.pooled import is_for_pooling
from atom_core.standalone.runner import declared_dtype

_SHARD_BYTES = 512 << 20  # one is held in memory
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"}


def write(name: str, out: Path, bits: int, progress: Progress = SILENT) -> dict[str, Any]:
    """The report. `out` appears whole, or not at all."""
    scratch.clear_abandoned(out.parent)
    _require_absent(out)
    config = Config.read(locate(name, weights=False))
    if is_for_pooling(locate(name, weights=False)):
        raise UnsupportedError(
            f"{name} embeds or classifies, and this writes only models that generate. Use ATOM_QUANTIZE."
        )
    dtype = declared_dtype(config)
    model = Backbone(images=False).build(config, dtype)
    if model.on_transformers:
        raise UnsupportedError(
            f"{name} uses the Transformers back end, which reads no quantized files. Use ATOM_QUANTIZE."
        )
    if model.weight_format.is_quantized:
        raise UnsupportedError(f"{name} is stored as {model.weight_format.name}. Give its unquantized checkpoint.")
    source = locate(name, tokenizer=True)
    stored = read_headers(source)
    planned = plan_load(model, source, stored).tensors
    candidates = [planned[own] for own in bits_by_tensor(model, planned, bits) if own != HEAD]
    # The format has only whole groups, and only linear layers: no stack of experts.
    chosen = {tensor.name for tensor in candidates if len(tensor.shape) == 2 and tensor.shape[1] % GROUP == 0}
    if not chosen:
        raise UnsupportedError(f"No layer of {name} has a multiple of {GROUP} inputs. Serve it with ATOM_QUANTIZE.")

    with _appearing_whole(out) as folder:
        _save_in_shards(folder, _converted(stored, chosen, _Packer(model.kernels, bits, dtype), progress))
        _copy_other_files(source, folder)
        values = {**config.values, "quantization_config": _declaration(stored, chosen, bits)}
        (folder / CONFIG).write_text(json.dumps(values, indent=2) + "\n")
    return {
        "folder": str(out),
        "bytes_before": sum(tensor.bytes for tensor in stored.values()),
        "bytes_after": sum(file.stat().st_size for file in out.glob("*.safetensors")),
        "bytes_left_out": sum(tensor.bytes for tensor in candidates if tensor.name not in chosen),
    }


def _require_absent(out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise FileExistsError(f"{out} exists, and ATOM overwrites nothing. Give a new folder.")


@contextlib.contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    # These would end the process without its clean-up. One that is ignored, as under nohup, stays so.
    fatal = [number for number in _ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]

    def leave(received: int, _: object) -> None:
        for number in fatal:  # a closed terminal sends its signal twice
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + received)

    try:
        for number in fatal:
            signal.signal(number, leave)
        with scratch.folder_in(out.parent, out.name) as folder:
            yield folder
            _require_absent(out)
            folder.rename(out)
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


class _Packer:
    """Rounds as ATOM_QUANTIZE does, but for scales in the model's dtype, which is how transformers holds them."""

    def __init__(self, kernels: Kernels, bits: int, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self._bits = bits
        self._dtype = dtype

    def __call__(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        rows, columns = weight.shape
        codes = torch.empty(rows, columns * self._bits // 8, dtype=torch.uint8)
        scales = torch.empty(rows, columns // GROUP, dtype=self._dtype)
        self._kernels.quantize(codes, scales, weight, self._bits)
        if not scales.isfinite().all():
            raise CheckpointError(f"ATOM cannot quantize {name}: it has weights that are too large or not finite.")
        parts = {"packed": codes.view(torch.int32), "scale": scales, "shape": torch.tensor(weight.shape)}
        return {f"{name}_{part}": tensor for part, tensor in parts.items()}


def _converted(
    stored: Mapping[str, StoredTensor], chosen: set[str], pack: _Packer, progress: Progress
) -> Iterator[dict[str, Tensor]]:
    watch = FileWatch({tensor.file for tensor in stored.values()})
    files = MappedFiles(watch)
    total = sum(tensor.bytes for tensor in stored.values())
    with progress.bar("Quantizing", total) as advance:
        for name, tensor in stored.items():
            view = files.view(tensor)
            yield pack(name, view) if name in chosen else {name: view.clone()}
            files.release(view)
            advance(tensor.bytes)
    watch.check()


def _save_in_shards(folder: Path, groups: Iterable[dict[str, Tensor]]) -> None:
    """The tensors of a group stay in one file."""
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total_size = 0
    saved_size = 0

    def save() -> None:
        path = folder / str(len(shards))
        try:
            save_file(waiting, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"Writing the checkpoint failed: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner may read
        shards.append(list(waiting))
        waiting.clear()

    for group in groups:
        if total_size - saved_size >= _SHARD_BYTES:
            save()
            saved_size = total_size
        waiting.update(group)
        total_size += sum(tensor.nbytes for tensor in group.values())
    save()

    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2)
    )


def _copy_other_files(source: Path, folder: Path) -> None:
    """The tokenizer, the chat template, the licence and the like."""
    for path in source.iterdir():
        is_of_weights = not _WEIGHT_SUFFIXES.isdisjoint(path.suffixes) or path.name in FORMAT_FILES
        if path.is_file() and not is_of_weights and not path.name.startswith("."):
            shutil.copyfile(path, folder / path.name)
    if (templates := source / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name)


def _declaration(stored: Mapping[str, StoredTensor], chosen: set[str], bits: int) -> dict[str, Any]:
    matrices = (name for name, tensor in stored.items() if name.endswith(".weight") and len(tensor.shape) == 2)
    plain_modules = {name.removesuffix(".weight") for name in matrices if name not in chosen}
    weights = {"type": "int", "num_bits": bits, "strategy": "group", "group_size": GROUP, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}},
        "ignore": sorted(plain_modules | {"lm_head"}),
    }
