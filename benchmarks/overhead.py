"""What a decode step of one request spends outside the kernels: vLLM, the plugin, the sampler and the detokenizer."""

import argparse
import os
import statistics
import time
from itertools import pairwise
from typing import Any
from unittest import mock

from atom_core.kernels.cpu import native
from benchmarks.engine import Vllm


def main() -> None:
    """Prints the median step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    # In one process, which can time the kernels, and which also counts the work of the front process.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine = Vllm(parser.parse_args().model, "bfloat16")
    run = native.Library.run
    inside = 0.0

    def timed(*arguments: Any) -> None:
        nonlocal inside
        start = time.perf_counter()
        run(*arguments)
        inside += time.perf_counter() - start

    with mock.patch.object(native.Library, "run", timed):
        readings = [(time.perf_counter() - inside, inside) for _ in engine.stream([list(range(100, 228))], 128)][8:]
    outside, kernels = (statistics.median(b - a for a, b in pairwise(series)) for series in zip(*readings, strict=True))
    print(f"A step spends {kernels * 1e3:.1f} ms in the kernels and {outside * 1e3:.2f} ms outside them.")


if __name__ == "__main__":
    main()
