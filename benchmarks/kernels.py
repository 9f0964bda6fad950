"""Each CPU kernel in bfloat16, against the limit of the machine that binds it and beside its torch reference."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.machine import usable_cores
from atom_core.settings import Settings
from benchmarks.cases import DTYPE, Call, cases
from benchmarks.limits import Limits

_SECONDS_PER_CASE = 1.5


def median_seconds(run: Callable[[], object]) -> float:
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_PER_CASE:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_all(calls: Sequence[Call]) -> Callable[[], object]:
    return lambda: [call() for call in calls]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    only = parser.parse_args().only

    threads = Settings.from_environment().threads or usable_cores()
    torch.set_num_threads(threads)
    kernels, limits = choose_kernels(torch.device("cpu"), DTYPE), Limits.measure(threads)
    print(f"Kernels: {kernels.describe()}. Limits: {limits}.\n")
    print("| Kernel | Time, µs | GB/s | GFLOPS | Share of limit | Times torch |\n|---|--:|--:|--:|---|--:|")
    for case in cases():
        if only not in case.name:
            continue
        calls = case.calls(kernels)
        # Replayed, as in a model's step.
        seconds = median_seconds(kernels.record(run_all(calls)) or run_all(calls)) / len(calls)
        del calls
        calls = case.calls(ReferenceKernels())[:4]
        reference = median_seconds(run_all(calls)) / len(calls)
        fastest, bound = limits.fastest(case.bytes, case.flops)
        rates = f"{case.bytes / seconds / 1e9:.1f} | {case.flops / seconds / 1e9:.0f}"
        print(
            f"| {case.name} | {seconds * 1e6:.0f} | {rates} "
            f"| {fastest / seconds:.0%} of {bound} | {reference / seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
