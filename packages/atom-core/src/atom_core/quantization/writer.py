"""Writes a model in 4 or 8 bits: a GGUF file from a GGUF file, and otherwise a compressed-tensors checkpoint."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from atom_core import scratch
from atom_core.errors import UnsupportedError
from atom_core.kernels.matrix import GROUP
from atom_core.progress import SILENT, Progress
from atom_core.quantization.calibration import calibrate
from atom_core.quantization.compressed_tensors import FolderWriter
from atom_core.quantization.gguf_file import GgufWriter
from atom_core.quantization.rounder import Rounder
from atom_core.quantization.source import Source
from atom_core.quantization.text import Text

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)


def write(
    name: str, out: Path, bits: int, progress: Progress = SILENT, text: Text | None = None, keep_stacks: bool = False
) -> dict[str, Any]:
    """The report. `out` appears whole, or not at all. With a `text`, the rounding is calibrated on that."""
    scratch.clear_abandoned(out.parent)
    _require_absent(out)
    source = Source(name, bits)
    if bool(source.gguf) != (out.suffix == ".gguf"):
        remedy = "a GGUF file, so end the new name in .gguf" if source.gguf else "a folder, so leave out .gguf"
        raise UnsupportedError(f"Quantizing {name} gives {remedy}.")
    if source.gguf and keep_stacks:
        raise UnsupportedError("A GGUF file keeps its stacks of experts, and quantizes them. Leave out --keep-stacks.")
    writer = GgufWriter(source) if source.gguf else FolderWriter(source, keep_stacks)
    if not writer.chosen:
        raise UnsupportedError(f"No layer of {name} has a multiple of {GROUP} inputs. Serve it with ATOM_QUANTIZE.")

    rounder = Rounder(source.model.kernels, writer.four_bits, writer.scale_dtype)
    with _scratch_beside(out) as folder:
        num_tokens = calibrate(source, writer.chosen, text, rounder, progress) if text else 0
        made = writer.write(folder, rounder, progress)
        _require_absent(out)
        made.rename(out)
    return {
        "folder": str(out),
        "bytes_before": sum(tensor.bytes for tensor in source.stored.values()),
        "bytes_after": sum(file.stat().st_size for file in ([out] if source.gguf else out.glob("*.safetensors"))),
        "bytes_left_out": sum(source.tensors[own].bytes for own in writer.wanted.keys() - writer.chosen.keys()),
        "calibration_tokens": num_tokens,
        "matrices": rounder.num_matrices,
        "calibrated_matrices": rounder.num_calibrated,
        "warnings": list(writer.warnings),
    }


def _require_absent(out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise FileExistsError(f"{out} exists, and ATOM overwrites nothing. Give a new name.")


@contextlib.contextmanager
def _scratch_beside(out: Path) -> Iterator[Path]:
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
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
