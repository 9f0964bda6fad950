"""Decode and prefill on cores that ATOM must share: with busy processes, and with too many threads of its own."""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from statistics import median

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
    """Tokens per second, once the step has been recorded."""
    stream = runner.stream(range(500, 508), 3 + _TOKENS)
    list(islice(stream, 3))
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


def print_rows(label: str, runner: Runner, counts: Sequence[int], rounds: int) -> None:
    """Each count of threads is compared with the first."""
    by_job = [median_rates(runner, job, counts, rounds) for job in (decode_rate, prefill_rate)]
    for row, threads in enumerate(counts):
        cells = (f"{rates[row]:.0f} | {rates[row] / rates[0]:.2f}" for rates in by_job)
        print(f"| {label} | {threads} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    cores = usable_cores()
    runner = Runner(arguments.model)
    print("| Beside | Threads | Decode, tokens/s | Ratio | Prefill, tokens/s | Ratio |\n|---|--:|--:|--:|--:|--:|")
    print_rows("Nothing", runner, [cores, 4 * cores], arguments.rounds)
    with busy_processes(cores):
        print_rows(f"{cores} busy processes", runner, [1, cores], arguments.rounds)


if __name__ == "__main__":
    main()
