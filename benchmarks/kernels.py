"""Each CPU kernel, against the limit of the machine that binds it and beside its torch reference."""

import argparse
import re
import time
from collections.abc import Callable

import torch

from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.cpu.limits import Limits
from atom_core.kernels.interface import Kernels
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.machine import usable_cores
from atom_core.settings import Settings
from benchmarks.cases import DTYPE, Case, cases, run_all
from benchmarks.family_cases import family_cases
from benchmarks.integer_cases import integer_cases

_TRIALS = 9
_SECONDS_PER_TRIAL = 0.1


def seconds_per_run(run: Callable[[], object]) -> float:
    """The mean over one trial."""
    runs = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS_PER_TRIAL:
        run()
        runs += 1
    return elapsed / runs


def time_beside_limits(case: Case, kernels: Kernels, threads: int) -> tuple[float, Limits]:
    """A shared machine's speed drifts, so the kernel and the limits take turns, and the best trial of each counts."""
    calls = case.calls(kernels)
    # Replayed, as in a model's step.
    run = (kernels.recorder and kernels.recorder.record(run_all(calls))) or run_all(calls)
    times, limits = zip(*((seconds_per_run(run), Limits.trial(threads)) for _ in range(_TRIALS)), strict=True)
    return min(times) / len(calls), Limits.best(limits)


def time_reference(case: Case) -> float:
    """Seconds for one call of the plain torch op."""
    calls = case.calls(ReferenceKernels())[:2]
    return min(seconds_per_run(run_all(calls)) for _ in range(2)) / len(calls)


@torch.inference_mode()
def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    only = parser.parse_args().only

    threads = Settings.from_environment().threads or usable_cores()
    torch.set_num_threads(threads)
    kernels = choose_kernels(torch.device("cpu"), DTYPE)
    print(f"Kernels: {kernels.describe()}\n")
    print("| Kernel | Time, µs | GB/s | GFLOPS | Share of limit | Times torch |\n|---|--:|--:|--:|---|--:|")
    for case in (*cases(), *integer_cases(), *family_cases()):
        if not re.search(only, case.name):
            continue
        seconds, limits = time_beside_limits(case, kernels, threads)
        reference = time_reference(case)
        fastest, bound = limits.fastest(case.bytes, case.flops)
        rates = f"{case.bytes / seconds / 1e9:.1f} | {case.flops / seconds / 1e9:.0f}"
        print(
            f"| {case.name} | {seconds * 1e6:.0f} | {rates} "
            f"| {fastest / seconds:.0%} of {bound} | {reference / seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
