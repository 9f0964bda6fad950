"""ATOM's hosts beside the peers' own servers, over HTTP, on the same GGUF file and with one streaming client.

benchmarks/jobs.py has the jobs, and benchmarks/servers.py each server's flags.
"""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.client import load_tokenizer
from benchmarks.jobs import JOBS, MAX_ROUNDS, Job, Passages
from benchmarks.llama_cpp import IkLlamaCpp, LlamaCpp
from benchmarks.servers import HOSTS, Command, Server, host_commands, peer_commands, running
from benchmarks.workload import cell

_PEERS = {"llama.cpp": LlamaCpp.name, "ik_llama.cpp": IkLlamaCpp.name}
_SERVERS = HOSTS | _PEERS
_WARM_UP_TOKENS = 4

Row = dict[str, list[float]]
"""Each server's tokens per second, in each round."""


def measure(
    job: Job, servers: Mapping[str, Server], passages: Passages, rounds: int, max_tokens: int
) -> dict[str, Row]:
    """The job's rows. The servers take turns in each round, so that a noisy minute slows them all."""
    rows: dict[str, Row] = {title: defaultdict(list) for title in job.rows}
    for index in range(0 if job.warm_up else 1, rounds + 1):
        limit = {"max_tokens": max_tokens if index else _WARM_UP_TOKENS}
        requests = [{**request, **limit} for request in job.requests(passages, index)]
        for name, server in servers.items():
            with server.turn() as client:
                answers = client.stream_together(requests)
            if not index:
                continue
            tokens = sum(answer.completion_tokens for answer in answers)
            for title, rate_of in job.rows.items():
                rate = rate_of(answers)
                print(f"{title}, round {index}, {name}: {rate:.1f} tokens/s, {tokens} new tokens", file=sys.stderr)
                if not math.isnan(rate):
                    rows[title][name].append(rate)
    return rows


def measure_file(gguf: Path, arguments: argparse.Namespace) -> tuple[dict[str, Row], dict[str, float]]:
    """Every row, and each server's seconds to its first answer. The peers start anew for each number of users."""

    def chosen(commands: Mapping[str, Command]) -> dict[str, Command]:
        return {name: command for name, command in commands.items() if name in map(_SERVERS.get, arguments.servers)}

    tokenizer = load_tokenizer(gguf)
    passages = Passages(tokenizer)
    jobs = [JOBS[name] for name in arguments.jobs]
    rows: dict[str, Row] = {}
    start_seconds: dict[str, float] = {}
    with running(chosen(host_commands(gguf, arguments.sglang)), tokenizer) as hosts:
        for users in sorted({job.users for job in jobs}):
            commands = peer_commands(gguf, users, arguments.llama_cpp, arguments.ik_llama_cpp, arguments.peer_drafts)
            with running(chosen(commands), tokenizer) as peers:
                servers = hosts | peers
                for name, server in servers.items():
                    start_seconds.setdefault(name, server.start_seconds)
                for job in jobs:
                    if job.users == users:
                        rows |= measure(job, servers, passages, arguments.rounds, arguments.tokens)
    return rows, start_seconds


def ratio_cell(speeds: Mapping[str, float]) -> str:
    """ATOM's better host over the better peer, in bold if ATOM loses."""
    ours = [speed for name, speed in speeds.items() if name in HOSTS.values()]
    theirs = [speed for name, speed in speeds.items() if name in _PEERS.values()]
    if not ours or not theirs:
        return ""
    ratio = round(max(ours) / max(theirs), 2)
    return f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}"


def print_table(model: str, rows: Mapping[str, Row], start_seconds: Mapping[str, float]) -> None:
    """In Markdown. A cell is blank if every answer came in one chunk."""
    names = list(start_seconds)
    lines: list[Sequence[str]] = [[model, *names, "Better host ÷ better peer"], ["---", *["--:"] * (len(names) + 1)]]
    for title, row in rows.items():
        cells = [cell(row[name]) if name in row else "" for name in names]
        medians = {name: median(rates) for name, rates in row.items()}
        lines.append([title, *cells, ratio_cell(medians)])
    cells = [f"{seconds:.1f}" for seconds in start_seconds.values()]
    start_speeds = {name: 1 / seconds for name, seconds in start_seconds.items()}
    lines.append(["Seconds to the first answer", *cells, ratio_cell(start_speeds)])
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--sglang", type=Path, help="the Python of an environment with atom-sglang")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, with llama-server built in build/")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the same")
    parser.add_argument("--peer-drafts", action="store_true", help="turns on the peers' own n-gram drafts")
    parser.add_argument("--servers", nargs="+", choices=_SERVERS, help="by default vLLM and all whose paths are given")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, choices=range(1, MAX_ROUNDS + 1), default=3)
    parser.add_argument("--tokens", type=int, default=64, help="the most new tokens in an answer")
    arguments = parser.parse_args()
    paths = {"sglang": arguments.sglang, "llama.cpp": arguments.llama_cpp, "ik_llama.cpp": arguments.ik_llama_cpp}
    available = ["vllm", *(name for name, path in paths.items() if path)]
    arguments.servers = arguments.servers or available
    if missing := [name for name in arguments.servers if name not in available]:
        parser.error(f"give the path of {' and '.join(missing)}")
    return arguments


def main() -> None:
    """Prints a table for each file, and each round's figures to standard error."""
    arguments = parse_arguments()
    for gguf in arguments.files:
        print_table(gguf.stem, *measure_file(gguf, arguments))


if __name__ == "__main__":
    main()
