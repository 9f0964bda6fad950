"""Each Triton kernel against the limit of the GPU that binds it. This needs only torch and Triton."""

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Sequence

import torch
from triton.testing import do_bench_cudagraph

from atom_core.kernels.arguments import Capacity
from atom_core.kernels.cpu.limits import Limits
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher, target_of
from benchmarks.cases import DTYPE, Case, run_all
from benchmarks.gpu_cases import gpu_cases


def seconds(run: Callable[[], object]) -> float:
    """Replayed from a graph, as in a host."""
    return float(do_bench_cudagraph(run, rep=20, return_mode="min")) / 1e3


def measure_limits() -> Limits:
    """The bandwidth of a large sum, and the arithmetic of a large matmul, both in torch."""
    large = torch.ones(1 << 29, dtype=torch.float32)
    square = torch.randn(8192, 8192, dtype=DTYPE)
    return Limits(large.nbytes / seconds(large.sum), 2 * len(square) ** 3 / seconds(lambda: square @ square))


@torch.inference_mode()
def main() -> None:
    """Print a table with a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    parser.add_argument("--compile", nargs=2, type=int, metavar=("PART", "PARTS"), help="only compile a part of them")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    cases = [case for case in gpu_cases() if re.search(arguments.only, case.name)]
    with torch.device("cuda") as device:
        kernels = TritonKernels(device, Capacity(), Launcher(device, target_of(device), rounds_activations=True))
        if arguments.compile:
            part, num_parts = arguments.compile
            for case in cases[part::num_parts]:
                case.calls(kernels)[0]()
        else:
            sys.exit(not _print_table(cases, kernels))


def _print_table(cases: Sequence[Case], kernels: TritonKernels) -> bool:
    """Returns whether every case ran."""
    limits = measure_limits()
    print(f"{torch.cuda.get_device_name()}, {kernels.describe()}\n")
    print("| Kernel | Time, µs | Share of limit |\n|---|--:|---|")
    all_ran = True
    for case in cases:
        try:
            calls = case.calls(kernels)
            per_call = seconds(run_all(calls)) / len(calls)
        except Exception as error:
            traceback.print_exc()
            print(f"| {case.name} | | failed: {type(error).__name__} |", flush=True)
            all_ran = False
            continue
        fastest, bound = limits.fastest(case.bytes, case.flops)
        print(f"| {case.name} | {per_call * 1e6:.1f} | {fastest / per_call:.0%} of {bound} |", flush=True)
    return all_ran


if __name__ == "__main__":
    main()
