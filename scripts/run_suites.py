"""Runs commands side by side, each on cores of its own. Most of a host's start uses only one."""

import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

_BYTES_PER_LANE = 9 << 30


def main(commands: list[str]) -> int:
    """Prints each command's output as it ends. The exit status is 1 if any failed."""
    cpus = sorted(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    lanes = max(1, min(len(commands), len(cpus), memory // _BYTES_PER_LANE))
    free: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for lane in range(lanes):
        free.put(cpus[lane::lanes])

    def run(command: str) -> int:
        os.sched_setaffinity(0, own := free.get())  # of this thread, and so of its children
        start = time.monotonic()
        done = subprocess.run(
            command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        free.put(own)
        print(
            f"{command}\n{done.stdout}Exit status {done.returncode} after {time.monotonic() - start:.0f} s\n",
            flush=True,
        )
        return done.returncode

    with ThreadPoolExecutor(lanes) as pool:
        return any(list(pool.map(run, commands)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
