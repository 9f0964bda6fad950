"""Each Triton kernel against the limit of the GPU that binds it. This needs only torch and Triton."""

import argparse
import re
from collections.abc import Callable

import torch
from triton.testing import do_bench_cudagraph

from atom_core.kernels.cpu.limits import Limits
from atom_core.kernels.records import Capacity
from atom_core.kernels.triton.backend import TritonKernels
from benchmarks.cases import DTYPE, run_all
from benchmarks.gpu_cases import gpu_cases


def seconds(run: Callable[[], object]) -> float:
    """Replayed from a graph, as in a host."""
    return float(do_bench_cudagraph(run, rep=20, return_mode="min")) / 1e3


def measure_limits() -> Limits:
    """The bandwidth of a large sum, and the arithmetic of a large product, both in torch."""
    large = torch.ones(1 << 29, dtype=torch.float32)
    square = torch.randn(8192, 8192, dtype=DTYPE)
    return Limits(large.nbytes / seconds(large.sum), 2 * len(square) ** 3 / seconds(lambda: square @ square))


@torch.inference_mode()
def main() -> None:
    """Print a table with a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    cases = [case for case in gpu_cases() if re.search(only, case.name)]
    with torch.device("cuda") as device:
        kernels = TritonKernels(device, Capacity())
        limits = measure_limits()
        print(f"{torch.cuda.get_device_name()}, {kernels.describe()}\n")
        print("| Kernel | Time, µs | Share of limit |\n|---|--:|---|")
        for case in cases:
            calls = case.calls(kernels)
            per_call = seconds(run_all(calls)) / len(calls)
            fastest, bound = limits.fastest(case.bytes, case.flops)
            print(f"| {case.name} | {per_call * 1e6:.1f} | {fastest / per_call:.0%} of {bound} |", flush=True)


if __name__ == "__main__":
    main()
