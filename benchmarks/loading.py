"""How long a model takes to bind from a warm page cache, and how much memory that costs."""

import resource
import sys
import time

import psutil

from atom_core import Runner, machine
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import stored_tensors


def measure(model: str) -> str:
    """The result, in a few sentences."""
    folder = locate(model)
    size = 0
    for path in {tensor.file for tensor in stored_tensors(folder).values()}:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size += len(chunk)
    before = machine.private_memory()
    resident_before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    runner = Runner(folder)
    seconds = time.perf_counter() - start
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident_before
    runner.generate([[1]], max_tokens=4)
    added = machine.private_memory() - before
    return (
        f"Built, planned and bound in {seconds:.2f} s, at a peak of {peak / size:.1%} of the files. After four steps, "
        f"private memory has grown by {added / 1e6:.0f} MB, which is {added / size:.1%} of them."
    )


if __name__ == "__main__":
    print(measure(sys.argv[1]))
