"""How long a model takes to bind from a warm page cache, and how much private memory that costs."""

import sys
import time

from atom_core import Runner, machine
from atom_core.checkpoint.files import locate


def measure(model: str) -> str:
    """The result, as a sentence."""
    folder = locate(model)
    size = 0
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size += len(chunk)
    before = machine.private_memory()
    start = time.perf_counter()
    runner = Runner(folder)
    seconds = time.perf_counter() - start
    runner.generate([[1]], max_tokens=4)
    added = machine.private_memory() - before
    return (
        f"Built, planned and bound in {seconds:.2f} s. After four steps, private memory has grown by "
        f"{added / 1e6:.0f} MB, which is {added / size:.1%} of the files."
    )


if __name__ == "__main__":
    print(measure(sys.argv[1]))
