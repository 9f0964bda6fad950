"""How far quantizing moves a model from its float32 self, beside llama.cpp's formats on the same tokens."""

import argparse
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoTokenizer

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.machine import usable_cores
from atom_core.quantization.text import Text, read_text
from atom_core.quantization.writer import write
from atom_core.standalone.pages import PagePool
from atom_core.standalone.runner import declared_dtype
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.models import FILES, MODELS, checkpoint
from benchmarks.workload import TEXT

_LENGTH = 512
_GGUF_KINDS = ("Q8_0", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K")
_ON_LOAD = ("int8", "int4")
_FP8_CACHE = "fp8-cache"
_CALIBRATED = ("calibrated", "calibrated-gguf")
_KINDS = (*_GGUF_KINDS, *_ON_LOAD, *_CALIBRATED, _FP8_CACHE)


@torch.inference_mode()
def log_probabilities(
    source: Path, chunks: list[list[int]], dtype: torch.dtype | None = None, fp8_cache: bool = False, **variables: str
) -> torch.Tensor:
    """For the second half of each chunk, which is what llama-perplexity scores."""
    folder = locate(source)
    config = Config.read(folder)
    with mock.patch.dict(os.environ, {"ATOM_QUANTIZE": ""} | variables):
        model = Backbone(fp8_cache=fp8_cache).build(config, dtype or declared_dtype(config))
        plan_load(model, folder).bind(model.context.device)
    pool = PagePool(model, pages=1, page_size=_LENGTH)
    halves = (pool.run([Chunk(chunk, 0, [0])])[0][_LENGTH // 2 : -1] for chunk in chunks)
    return torch.cat([model.logits(hidden).log_softmax(-1) for hidden in halves])


def calibration_text(folder: Path, file: Path | None) -> Text:
    """By default ATOM's own manual, which shares nothing with the text that is scored."""
    files = [file] if file else sorted(Path(__file__).parents[1].glob("docs/*.md"))
    return Text.encode("\n".join(map(read_text, files)), AutoTokenizer.from_pretrained(folder))


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source folder, built in build/")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {_LENGTH} tokens")
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    parser.add_argument("--calibration", type=Path, help="a text file, for the calibrated kinds")
    arguments = parser.parse_args()
    gguf_kinds = [kind for kind in arguments.kinds if kind in _GGUF_KINDS]
    folder = checkpoint(arguments.model)
    peer = LlamaCpp(arguments.llama_cpp, usable_cores())
    files = {kind: peer.convert(folder, kind, FILES / arguments.model) for kind in ("F32", *gguf_kinds)}

    print("| Weights | Mean KL divergence |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")
        base = Path(scratch, "base")
        text.write_text(TEXT[:100_000])

        def perplexity(kind: str, *options: object) -> str:
            sizes = ("-t", peer.threads, "-c", _LENGTH, "--chunks", arguments.chunks)
            return peer.run("llama-perplexity", "-m", files[kind], *sizes, "--kl-divergence-base", base, *options)

        perplexity("F32", "-f", text)
        for kind in gguf_kinds:
            (mean,) = re.findall(r"Mean\s+KLD:\s+(\S+)", perplexity(kind, "--kl-divergence"))
            print(f"| llama.cpp, {kind} | {float(mean):.5f} |", flush=True)
        # After a tag of 8 bytes and three counts, the file lists the tokens that were scored.
        chunks = np.fromfile(base, np.int32, arguments.chunks * _LENGTH, offset=20).reshape(-1, _LENGTH).tolist()

    exact = log_probabilities(folder, chunks, torch.float32)

    def report(label: str, moved: torch.Tensor) -> None:
        print(f"| ATOM, {label} | {(exact.exp() * (exact - moved)).sum(-1).mean():.5f} |", flush=True)

    for kind in arguments.kinds:
        if kind in _GGUF_KINDS:
            report(kind, log_probabilities(files[kind], chunks))
        elif kind in _ON_LOAD:
            report(kind, log_probabilities(folder, chunks, ATOM_QUANTIZE=kind))
            unrounded = log_probabilities(folder, chunks, ATOM_QUANTIZE=kind, ATOM_EXACT_ACTIVATIONS="1")
            report(f"{kind}, exact activations", unrounded)
        elif kind in _CALIBRATED:
            source = peer.convert(folder, "plain", FILES / arguments.model) if kind.endswith("gguf") else folder
            with tempfile.TemporaryDirectory(dir=FILES) as scratch:
                out = Path(scratch, "model.gguf" if source.is_file() else "model")
                write(str(source), out, bits=4, text=calibration_text(folder, arguments.calibration))
                # The variable gives an output layer that is still as stored the 8 bits that it has in the other rows.
                moved = log_probabilities(out, chunks, ATOM_QUANTIZE="int4")
            report(f"4 bits, calibrated, as {'GGUF' if source.is_file() else 'compressed-tensors'}", moved)
        else:
            report("bfloat16, with an 8-bit cache", log_probabilities(folder, chunks, fp8_cache=True))
    print(f"\nOn {len(exact)} tokens.")


if __name__ == "__main__":
    main()
