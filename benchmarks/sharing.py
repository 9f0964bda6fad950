"""Decode, prefill and loading on cores that ATOM must share: with busy processes, or too many threads of its own."""

import argparse
import contextlib
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import median
from unittest import mock

import torch

from atom_core import Runner
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.machine import usable_cores

_TOKENS = 40
_PROMPT_LENGTHS = count(200)
"""Each comes once, so that no prompt is replayed."""


@contextlib.contextmanager
def busy_processes(number: int) -> Iterator[None]:
    """Each spins until this ends."""
    with contextlib.ExitStack() as stack:
        for _ in range(number):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def decode_rate(runner: Runner) -> float:
    """Tokens per second, after the first."""
    stream = runner.stream(range(500, 508), 1 + _TOKENS)
    next(stream)
    start = time.perf_counter()
    return len(list(stream)) / (time.perf_counter() - start)


def prefill_rate(runner: Runner) -> float:
    """Tokens per second."""
    length = next(_PROMPT_LENGTHS)
    start = time.perf_counter()
    runner.generate([range(500, 500 + length)], max_tokens=1)
    return length / (time.perf_counter() - start)


def median_rates(runner: Runner, job: Callable[[Runner], float], counts: Sequence[int], rounds: int) -> list[float]:
    """For each count of threads. They take turns."""
    kernels = runner.model.kernels
    assert isinstance(kernels, CpuKernels)
    rates: dict[int, list[float]] = {threads: [] for threads in counts}
    for _ in range(rounds):
        for threads in counts:
            kernels.threads = threads
            torch.set_num_threads(min(threads, usable_cores()))
            rates[threads].append(job(runner))
    return [median(rates[threads]) for threads in counts]


def median_load_rates(model: str, counts: Sequence[int], rounds: int) -> list[float]:
    """Megabytes of weights per second, from a warm page cache, for each count of threads. They take turns."""
    Runner(model)
    rates: dict[int, list[float]] = {threads: [] for threads in counts}
    for _ in range(rounds):
        for threads in counts:
            torch.set_num_threads(min(threads, usable_cores()))
            with mock.patch.dict(os.environ, ATOM_THREADS=str(threads)):
                start = time.perf_counter()
                runner = Runner(model)
                rates[threads].append(runner.model.weight_bytes / 1e6 / (time.perf_counter() - start))
            del runner
            gc.collect()
    return [median(rates[threads]) for threads in counts]


def print_rows(label: str, runner: Runner, to_load: str | None, counts: Sequence[int], rounds: int) -> None:
    """Each count of threads is compared with the first."""
    by_job = [median_rates(runner, job, counts, rounds) for job in (decode_rate, prefill_rate)]
    if to_load:
        by_job.append(median_load_rates(to_load, counts, rounds))
    for row, threads in enumerate(counts):
        cells = (f"{rates[row]:.0f} | {rates[row] / rates[0]:.2f}" for rates in by_job)
        print(f"| {label} | {threads} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", help="also time the loading of this quantized file or model, or under ATOM_QUANTIZE")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    cores = usable_cores()
    runner = Runner(arguments.model)
    jobs = ["Decode, tokens/s", "Prefill, tokens/s", *(["Loading, MB/s"] if arguments.load else [])]
    print("| Beside | Threads |", *(f"{job} | Ratio |" for job in jobs))
    print("|---|--:|" + "--:|--:|" * len(jobs))
    print_rows("Nothing", runner, arguments.load, [cores, 4 * cores], arguments.rounds)
    with busy_processes(cores):
        print_rows(f"{cores} busy processes", runner, arguments.load, [1, cores], arguments.rounds)


if __name__ == "__main__":
    main()
