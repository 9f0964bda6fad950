"""What the Transformers back end costs SmolLM2-360M in vLLM, beside ATOM's own code for it."""

import argparse
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.models import alternate, checkpoint, print_ratio
from benchmarks.processes import answering
from benchmarks.workload import Rates

_IMPLEMENTATIONS = {"ATOM's own code": "auto", "The Transformers back end": "transformers"}


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    engine = partial(answering, sys.executable, "benchmarks.engine", "vllm", checkpoint("SmolLM2-360M"), "bfloat16")
    with ExitStack() as stack:
        programs = {}
        for label, implementation in _IMPLEMENTATIONS.items():
            ask = stack.enter_context(engine(f"model_impl={implementation}"))
            ask("decode")  # to warm up
            programs[label] = partial(lambda ask: Rates(*ask("all")), ask)
        print_ratio("SmolLM2-360M-Instruct", alternate(programs, rounds))


if __name__ == "__main__":
    main()
