"""Time and memory at the usual context and batch, and at ten times each, beside the growth of the arithmetic."""

import argparse
import time
from functools import partial
from pathlib import Path

import torch

from atom_core import Runner, machine
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.decoding.batches import Chunk
from atom_core.hosting.startup import bytes_per_token
from atom_core.standalone.pages import PagePool
from benchmarks.ranks import on_ranks
from benchmarks.workload import BATCH, PREFILL_TOKENS

_PAGE_SIZE = 16


def measure(folder: Path, requests: int, tokens: int) -> tuple[float, float, float]:
    """Seconds, multiplications, and the memory added besides the cache, for the first `tokens` of each request."""
    model = Runner(folder).model
    config = Config.read(folder)
    pages = -(-tokens // _PAGE_SIZE)
    pool = PagePool(model, requests * pages, _PAGE_SIZE)
    pool.run([Chunk([1], 0, [0])])
    before = machine.private_memory()
    start = time.perf_counter()
    size = model.context.max_tokens
    for done in range(0, tokens, size):
        ids = torch.randint(model.vocab_size, (requests, min(size, tokens - done))).tolist()
        pool.run([Chunk(row, done, range(i * pages, (i + 1) * pages)) for i, row in enumerate(ids)])
    seconds = time.perf_counter() - start
    added = machine.private_memory() - before
    weights = model.weight_bytes / 2 - model.vocab_size * model.hidden_size
    work = requests * tokens * (weights + tokens * model.hidden_size * config.integer("num_hidden_layers"))
    return seconds, work, added - requests * pages * _PAGE_SIZE * bytes_per_token(model)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense one, with tied embeddings"
    )
    folder = locate(parser.parse_args().model)
    print("| Ten times the | Arithmetic | Time | Memory besides the cache, MB |\n|---|--:|--:|--:|")
    for name, sizes in (
        ("Prompt", [(1, PREFILL_TOKENS), (1, 10 * PREFILL_TOKENS)]),
        ("Batch", [(BATCH, 1), (10 * BATCH, 1)]),
    ):
        # Each in a process of its own, so that none inherits another's buffers.
        small, large = (on_ranks(1, partial(measure, folder, *size))[0] for size in sizes)
        memory = f"{small[2] / 1e6:.0f} to {large[2] / 1e6:.0f}"
        print(f"| {name} | {large[1] / small[1]:.1f} x | {large[0] / small[0]:.1f} x | {memory} |")


if __name__ == "__main__":
    main()
