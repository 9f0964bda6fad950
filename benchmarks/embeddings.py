"""A thousand sentences through all-MiniLM-L6-v2: in vLLM, beside sentence-transformers and ONNX Runtime."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from atom_core.machine import usable_cores
from benchmarks.embedder import PROGRAMS, SENTENCES
from benchmarks.processes import answering
from benchmarks.workload import cell

_OURS, _REFERENCE, *_ = PROGRAMS


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the Python of an environment that has both")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rates: dict[str, list[float]] = {program: [] for program in PROGRAMS}
    embeddings = {}
    with ExitStack() as stack:
        askers = {}
        for program in PROGRAMS:
            python = sys.executable if program == _OURS else arguments.peers
            askers[program] = stack.enter_context(answering(python, "benchmarks.embedder", program, usable_cores()))
            _, embeddings[program] = askers[program]("")  # also to warm up
        for _ in range(arguments.rounds):
            for program, ask in askers.items():
                seconds, _ = ask("")
                rates[program].append(len(SENTENCES) / seconds)

    print(f"| Program | Sentences/s | ATOM over it | Largest difference from {_REFERENCE} |\n|---|--:|--:|--:|")
    for program, own in rates.items():
        difference = np.abs(np.subtract(embeddings[program], embeddings[_REFERENCE])).max()
        print(f"| {program} | {cell(own)} | {median(rates[_OURS]) / median(own):.2f} | {difference:.1e} |")


if __name__ == "__main__":
    main()
