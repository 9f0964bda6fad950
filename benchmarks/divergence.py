"""How far quantizing moves a model from its float32 self, beside llama.cpp's formats on the same tokens."""

import argparse
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from atom_core import Runner
from atom_core.machine import usable_cores
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.models import FILES, MODELS, checkpoint
from benchmarks.workload import TEXT

_CHUNKS = 4
_LENGTH = 256


def log_probabilities(folder: Path, chunks: list[list[int]], dtype: torch.dtype, quantize: str) -> torch.Tensor:
    """For the second half of each chunk, which is what llama-perplexity scores."""
    with mock.patch.dict(os.environ, ATOM_QUANTIZE=quantize):
        runner = Runner(folder, dtype)
    return torch.cat([runner.logits(chunk)[_LENGTH // 2 : -1].log_softmax(-1) for chunk in chunks])


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source folder, built in build/")
    arguments = parser.parse_args()
    folder = checkpoint(arguments.model)
    peer = LlamaCpp(arguments.llama_cpp, usable_cores())

    print("| Weights | Mean KL divergence |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")
        base = Path(scratch, "base")
        text.write_text(TEXT[:20_000])

        def perplexity(kind: str, *options: object) -> str:
            gguf = peer.convert(folder, kind, FILES / arguments.model)
            sizes = ("-c", _LENGTH, "--chunks", _CHUNKS)
            return peer.run("llama-perplexity", "-m", gguf, *sizes, "--kl-divergence-base", base, *options)

        perplexity("F32", "-f", text)
        for kind in ("Q8_0", "Q4_0"):
            (mean,) = re.findall(r"Mean\s+KLD:\s+(\S+)", perplexity(kind, "--kl-divergence"))
            print(f"| llama.cpp, {kind} | {float(mean):.5f} |", flush=True)
        # After a tag of 8 bytes and three counts, the file lists the tokens that were scored.
        chunks = np.fromfile(base, np.int32, _CHUNKS * _LENGTH, offset=20).reshape(_CHUNKS, -1).tolist()

    exact = log_probabilities(folder, chunks, torch.float32, "")
    for dtype in (torch.bfloat16, torch.float32):
        for kind in ("int8", "int4"):
            divergence = (exact.exp() * (exact - log_probabilities(folder, chunks, dtype, kind))).sum(-1).mean()
            print(f"| ATOM, {kind}, in {str(dtype).removeprefix('torch.')} | {divergence:.5f} |", flush=True)


if __name__ == "__main__":
    main()
