"""Whole models on a GPU, in each host, beside the host's own."""

import argparse
import sys
from pathlib import Path

from benchmarks.models import MODELS, checkpoint, host_process, print_row
from benchmarks.workload import COLUMNS, Rates


def main() -> None:
    """Print a table for each model, with the best of four measurements in each cell."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*MODELS, "MLA"], help="these, or folders")
    parser.add_argument("--sglang", type=Path, help="the Python of an environment with atom-sglang")
    arguments = parser.parse_args()
    for name in arguments.models:
        folder = Path(name) if Path(name).is_dir() else checkpoint(name)
        print(f"\n| {name} | {' | '.join(COLUMNS)} |\n|---|--:|--:|--:|")
        for host, python in (("vllm", Path(sys.executable)), ("sglang", arguments.sglang)):
            if python is None:
                continue
            for label, atom_gpu in ((f"ATOM in {host}", "1"), (f"{host}'s own model", "0")):
                with host_process(host, python, folder, ATOM_GPU=atom_gpu) as measure:
                    measurements = [measure(False) for _ in range(4)]
                    print_row(label, Rates(*map(max, *measurements)))


if __name__ == "__main__":
    main()
