"""What a host costs: single streaming decode over HTTP, beside `Runner.stream` with no host on the same prompt."""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from atom_core import Runner
from benchmarks.client import Answer, Request, load_tokenizer
from benchmarks.jobs import JSON_FORMAT, Passages
from benchmarks.servers import CONTEXT_LENGTH, HOSTS, Server, host_commands, running
from benchmarks.workload import CONTEXT_TOKENS, cell

CASES: dict[str, Request] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    "logprobs": {"temperature": 0, "logprobs": 5},
    "grammar": {"temperature": 0, "response_format": JSON_FORMAT},
}
_WARM_UP_TOKENS = 64
_RECORDING_TOKENS = 2
_WITHIN_A_BURST = 1e-3
"""Seconds between two tokens."""


class Pair(NamedTuple):
    """The answers to one prompt, one soon after the other."""

    runner: Answer
    host: Answer


def runner_answer(runner: Runner, prompts: Iterator[list[int]], tokens: int) -> tuple[list[int], Answer]:
    """The next prompt whose answer has all the tokens, since a Runner stops at the end of a sequence."""
    while True:
        prompt = next(prompts)
        sent = time.perf_counter()
        arrivals = [time.perf_counter() for _ in runner.stream(prompt, tokens)]
        if len(arrivals) == tokens:
            # Each call of a Runner records its steps anew, which a host does only once.
            gaps = (later - earlier for earlier, later in pairwise(arrivals[_RECORDING_TOKENS:]))
            last = next(index for index, gap in enumerate(gaps, _RECORDING_TOKENS) if gap > _WITHIN_A_BURST)
            return prompt, Answer(sent, arrivals[last:], len(prompt), tokens, first_chunk_tokens=last + 1)


def take_turns(
    runner: Runner, hosts: Mapping[str, Server], prompts: Iterator[list[int]], case: str, tokens: int
) -> dict[str, Pair]:
    """The Runner, and then each host, on one new prompt."""
    prompt, baseline = runner_answer(runner, prompts, tokens)
    request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **CASES[case]}
    pairs = {}
    for name, server in hosts.items():
        with server.turn() as client:
            answer = client.stream(request)
        if answer.completion_tokens != tokens:
            raise RuntimeError(f"{name}, {case}: the answer ended after {answer.completion_tokens} of {tokens} tokens.")
        pairs[name] = Pair(baseline, answer)
    return pairs


def print_row(title: str, pairs: Sequence[Pair]) -> None:
    """The share and the extra time are medians over the pairs. The gap is the longest of all."""
    rates = [pair.host.decode_rate for pair in pairs]
    share = median(pair.host.decode_rate / pair.runner.decode_rate for pair in pairs)
    extra_seconds = median(1 / pair.host.decode_rate - 1 / pair.runner.decode_rate for pair in pairs)
    gap = max(pair.host.longest_gap for pair in pairs)
    print(f"| {title} | {cell(rates)} | {share:.2f} | {extra_seconds * 1e3:.2f} | {gap * 1e3:.0f} |")


def print_table(model: str, results: Mapping[tuple[str, str], Sequence[Pair]]) -> None:
    """In Markdown."""
    print(f"| {model} | Tokens/s | Share of Runner's | Extra ms per token | Longest gap, ms |\n|---|--:|--:|--:|--:|")
    baselines = {pair.runner.sent: pair.runner for pairs in results.values() for pair in pairs}
    print_row("Runner, greedy", [Pair(answer, answer) for answer in baselines.values()])
    for (host, case), pairs in results.items():
        print_row(f"{host}, {case}", pairs)


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name. ATOM_QUANTIZE applies to every program")
    parser.add_argument("--sglang", type=Path, help="the Python of an environment with atom-sglang")
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, help="by default vLLM, and SGLang if its path is given")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128, help="the new tokens of each answer")
    arguments = parser.parse_args()
    if "sglang" in (arguments.hosts or ()) and not arguments.sglang:
        parser.error("give the path of sglang")
    return arguments


def main() -> None:
    """Prints the table."""
    arguments = parse_arguments()
    os.environ["ATOM_DRAFTS"] = "0"  # a Runner has none
    tokenizer = load_tokenizer(arguments.model)
    passages = Passages(tokenizer)
    prompts = (passages.prose_ids(index, CONTEXT_TOKENS) for index in count())
    runner = Runner(arguments.model, context_length=CONTEXT_LENGTH)
    commands = host_commands(arguments.model, arguments.sglang)
    if arguments.hosts:
        commands = {HOSTS[host]: commands[HOSTS[host]] for host in arguments.hosts}
    results: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    with running(commands, tokenizer) as hosts:
        for case in arguments.cases:
            take_turns(runner, hosts, prompts, case, _WARM_UP_TOKENS)
        for _ in range(arguments.rounds):
            for case in arguments.cases:
                for host, pair in take_turns(runner, hosts, prompts, case, arguments.tokens).items():
                    results[host, case].append(pair)
    print_table(Path(arguments.model).name, results)


if __name__ == "__main__":
    main()
