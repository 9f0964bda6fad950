"""Real sentences through an embedder: ATOM behind vLLM's HTTP server, beside peers that run as libraries."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from atom_core.machine import usable_cores
from benchmarks import servers
from benchmarks.client import load_tokenizer
from benchmarks.embedder import MAX_TOKENS, PEERS, SENTENCES
from benchmarks.processes import answering
from benchmarks.workload import cell

_REFERENCE, *_ = PEERS

Round = Callable[[int], Sequence[Any]]
"""Embeds that many sentences, and gives the seconds and the embeddings."""


def _commands(model: str) -> dict[str, servers.Command]:
    """vLLM with its default flags, on the checkpoint's own weights and on weights that are rounded on load."""
    serve = ["ATOM_TRUNCATE=1", Path(sys.executable).with_name("vllm"), "serve", model]
    name = servers.HOSTS["vllm"]
    return {name: ["env", *serve], f"{name}, int8": ["env", "ATOM_QUANTIZE=int8", *serve]}


def _over_http(server: servers.Server, count: int) -> tuple[float, np.ndarray]:
    """All in one request, as LangChain sends up to a thousand."""
    with server.turn() as client:
        start = time.perf_counter()
        embeddings = client.embed(SENTENCES[:count])
        return time.perf_counter() - start, embeddings


def _in_process(ask: Callable[[str], Any], count: int) -> Any:
    return ask(str(count))


def _compare(model: str, arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        programs: dict[str, Round] = {}
        for peer in dict.fromkeys([_REFERENCE, *arguments.against]):
            ask = stack.enter_context(answering(arguments.peers, "benchmarks.embedder", peer, model, usable_cores()))
            programs[peer] = partial(_in_process, ask)
        commands = _commands(model)
        for name, server in stack.enter_context(servers.running(commands, load_tokenizer(model), embeds=True)).items():
            programs[name] = partial(_over_http, server)
        # This also warms them up.
        embeddings = {name: np.array(run(arguments.sentences)[1]) for name, run in programs.items()}
        rates: dict[str, list[float]] = {name: [] for name in programs}
        for _ in range(arguments.rounds):
            for name, run in programs.items():
                seconds, _ = run(arguments.sentences)
                rates[name].append(arguments.sentences / seconds)

    print(f"\n| {model} | Sentences/s | Over {_REFERENCE} | Lowest cosine to float32 |\n|---|--:|--:|--:|")
    for name, own in rates.items():
        cosine = np.sum(embeddings[name] * embeddings[_REFERENCE], axis=1).min()
        print(f"| {name} | {cell(own)} | {median(own) / median(rates[_REFERENCE]):.2f} | {cosine:.5f} |", flush=True)


def main() -> None:
    """Prints a table for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, required=True, help="the Python of an environment that has them, and onnx"
    )
    parser.add_argument("--against", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--models", nargs="+", choices=MAX_TOKENS, default=list(MAX_TOKENS))
    parser.add_argument("--sentences", type=int, choices=range(1, len(SENTENCES) + 1), default=1000, metavar="N")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for model in arguments.models:
        _compare(model, arguments)


if __name__ == "__main__":
    main()
