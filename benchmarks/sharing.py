"""Single decode on cores that ATOM must share: with busy processes, and with too many threads of its own."""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median

from atom_core import Runner
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.machine import usable_cores

_TOKENS = 40


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Each spins until this ends."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def decode_rate(runner: Runner, threads: int) -> float:
    """Tokens per second, once the step has been recorded."""
    assert isinstance(runner.model.kernels, CpuKernels)
    runner.model.kernels.threads = threads
    stream = runner.stream(range(500, 508), 3 + _TOKENS)
    list(islice(stream, 3))
    start = time.perf_counter()
    return len(list(stream)) / (time.perf_counter() - start)


def print_rows(label: str, runner: Runner, counts: Sequence[int], rounds: int) -> None:
    """The counts take turns. Each is compared with the first."""
    results = [[decode_rate(runner, threads) for threads in counts] for _ in range(rounds)]
    rates = [median(column) for column in zip(*results, strict=True)]
    for threads, rate in zip(counts, rates, strict=True):
        print(f"| {label} | {threads} | {rate:.1f} | {rate / rates[0]:.2f} |", flush=True)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cores = usable_cores()
    runner = Runner(arguments.model)
    print("| Beside | Threads | Tokens/s | Ratio |\n|---|--:|--:|--:|")
    print_rows("Nothing", runner, [cores, 4 * cores], arguments.rounds)
    with busy_processes(cores):
        print_rows(f"{cores} busy processes", runner, [1, cores], arguments.rounds)


if __name__ == "__main__":
    main()
