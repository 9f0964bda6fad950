"""What a diffusion pipeline is made of and what it needs, from its headers alone."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from atom_core import machine
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import PIPELINE_INDEX, SINGLE_FILE
from atom_core.checkpoint.safetensors import StoredTensor, fetch_headers, read_headers
from atom_core.cli import text
from atom_core.errors import cannot_load
from atom_core.machine import format_bytes
from atom_core.quantization.rounded import rounded_bytes
from atom_core.runtime.budget import room_for_weights
from atom_core.settings import Settings

_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
_WITHOUT_WEIGHTS = re.compile(r"Tokenizer|Processor|Extractor|Scheduler|Guidance")
_DENOISERS = ("transformer", "unet")
_EMBEDDING = re.compile(r"(embed_tokens|embedding|shared)\.weight$")
_BFLOAT16_BYTES = 2


def examine(name: str, folder: Path) -> dict[str, Any]:
    """The report. `folder` holds at least the index. Raises CheckpointError if a part's weights are lost or damaged."""
    index = read_json(folder / PIPELINE_INDEX)
    if not isinstance(index.get("_class_name"), str):
        raise cannot_load(f'{folder / PIPELINE_INDEX} does not name its pipeline in "_class_name"')
    classes = {part: entry for part, entry in index.items() if _names_a_class(entry)}
    quantize = Settings.from_environment().quantize
    parts = []
    for part, (library, class_name, *_) in classes.items():
        if _WITHOUT_WEIGHTS.search(class_name):
            continue
        if Path(part).name != part or part == "..":
            raise cannot_load(f"{folder / PIPELINE_INDEX} points outside its checkpoint, to {part!r}")
        tensors = _tensors(name, part, library).values()
        stored = Counter[str]()
        for tensor in tensors:
            stored[str(tensor.dtype).removeprefix("torch.")] += tensor.bytes
        parts.append(
            {
                "name": part,
                "class": class_name,
                "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
                "bytes_by_dtype": dict(stored.most_common()),
                "weight_bytes": sum(_held_bytes(part, tensor, quantize) for tensor in tensors),
            }
        )
    weight_bytes = sum(part["weight_bytes"] for part in parts)
    room = room_for_weights(machine.usable_memory())
    return {
        "pipeline": index["_class_name"],
        "hosts": ["omni"],
        "scheduler": classes["scheduler"][1] if "scheduler" in classes else None,
        "quantize": quantize,
        "parts": parts,
        "weight_bytes": weight_bytes,
        "room_bytes": room,
        "residency": "whole" if weight_bytes <= room else "none",
    }


def _names_a_class(entry: Any) -> bool:
    """A part is [library, class]. One that the checkpoint leaves out is [null, null]."""
    return isinstance(entry, list) and len(entry) >= 2 and all(isinstance(word, str) for word in entry[:2])


def _tensors(name: str, part: str, library: str) -> dict[str, StoredTensor]:
    files = (SINGLE_FILE, _DIFFUSERS_FILE) if library == "transformers" else (_DIFFUSERS_FILE, SINGLE_FILE)
    root = Path(name).expanduser()
    if not root.is_dir():
        return fetch_headers(name, part, files)
    # As in diffusers, a pipeline of one model may keep it beside the index.
    folder = root if (root / _DIFFUSERS_FILE).exists() and not (root / part).exists() else root / part
    if not folder.is_dir():
        raise cannot_load(f"{root} lacks the folder {part}", "If a download was interrupted, run it again.")
    present = (file for file in files if any(folder.glob(f"{file}*")))
    return read_headers(folder, next(present, files[0]))


def _held_bytes(part: str, tensor: StoredTensor, quantize: str | None) -> int:
    is_matrix = len(tensor.shape) == 2 and not _EMBEDDING.search(tensor.name)
    if quantize and is_matrix and part.startswith(_DENOISERS):
        return rounded_bytes(tensor.shape, int(quantize.removeprefix("int")))
    are_filters = len(tensor.shape) == 4 and part.startswith((*_DENOISERS, "vae"))
    if quantize and (are_filters or (is_matrix and part.startswith("text_encoder"))):
        return rounded_bytes((tensor.shape[0], math.prod(tensor.shape[1:])), 8)
    return math.prod(tensor.shape) * _BFLOAT16_BYTES


def describe(report: dict[str, Any]) -> str:
    """The report, as text."""
    rounding = f", with matrices rounded to {report['quantize']} on load" if report["quantize"] else ""
    fits = "They fit" if report["residency"] == "whole" else "They do not fit"
    summary = {
        "Pipeline": f"{report['pipeline']}, for omni",
        "Scheduler": report["scheduler"] or "none",
        "Weights": f"about {format_bytes(report['weight_bytes'])} in bfloat16{rounding}",
        "Memory": f"room for {format_bytes(report['room_bytes'])} of weights. {fits}",
    }
    rows = []
    for part in report["parts"]:
        stored = ", ".join(f"{format_bytes(size)} of {dtype}" for dtype, size in part["bytes_by_dtype"].items())
        rows.append(
            (part["name"], part["class"], f"{part['parameters']:,}", stored, format_bytes(part["weight_bytes"]))
        )
    return f"{text.fields(summary)}\n\n{text.table(('Part', 'Class', 'Parameters', 'Stored', 'In memory'), rows)}"
