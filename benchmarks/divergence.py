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

_CHUNKS = 16
_LENGTH = 512


def log_probabilities(folder: Path, chunks: list[list[int]], dtype: torch.dtype, **variables: str) -> torch.Tensor:
    """For the second half of each chunk, which is what llama-perplexity scores."""
    with mock.patch.dict(os.environ, variables):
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
        text.write_text(TEXT[:100_000])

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

    exact = log_probabilities(folder, chunks, torch.float32, ATOM_QUANTIZE="")
    for kind in ("int8", "int4"):
        for label, variables in (("", {}), (", exact activations", {"ATOM_EXACT_ACTIVATIONS": "1"})):
            moved = log_probabilities(folder, chunks, torch.bfloat16, ATOM_QUANTIZE=kind, **variables)
            print(f"| ATOM, {kind}{label} | {(exact.exp() * (exact - moved)).sum(-1).mean():.5f} |", flush=True)
    print(f"\nOn {len(exact)} tokens.")


if __name__ == "__main__":
    main()
