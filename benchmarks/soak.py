"""Many clients for a long time, against a server in float32 whose cache is too small for them all.

Start the server with --served-model-name model and its metrics on. It fails on any error, growth or changed answer.
"""

import argparse
import asyncio
import random
import re
import statistics
import sys
import time
from dataclasses import dataclass, field

import httpx
import openai
import psutil

from benchmarks.workload import TEXT

_MAX_GROWTH = 1.02
_COMPARED = 16


@dataclass
class Record:
    """What all the clients have seen."""

    latencies: list[float] = field(default_factory=list)
    answers: list[tuple[str, int, str]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    tokens: int = 0
    dropped: int = 0


async def complete(client: openai.AsyncOpenAI, prompt: str, tokens: int) -> tuple[str, int]:
    """The greedy text, and its number of tokens."""
    response = await client.completions.create(model="model", prompt=prompt, max_tokens=tokens, temperature=0)
    assert response.usage
    return response.choices[0].text, response.usage.completion_tokens


async def visit(client: openai.AsyncOpenAI, chance: random.Random, until: float, record: Record) -> None:
    """One client, which sends requests until the deadline and now and then hangs up."""
    while (start := time.monotonic()) < until:
        shared = chance.randrange(4) * 1000
        own = chance.randrange(len(TEXT) - 1000)
        prompt = TEXT[shared : shared + 300] + TEXT[own : own + chance.choice([10, 60, 300])]
        tokens = chance.choice([4, 24, 96])
        try:
            if chance.random() < 0.1:
                async with await client.completions.create(
                    model="model", prompt=prompt, max_tokens=96, stream=True
                ) as stream:
                    await anext(stream)
                record.dropped += 1
                continue
            text, generated = await complete(client, prompt, tokens)
        except openai.APIError as error:
            record.failures.append(repr(error))
            return
        record.latencies.append(time.monotonic() - start)
        record.answers.append((prompt, tokens, text))
        record.tokens += generated


def private_bytes(server: psutil.Process) -> int:
    """Of the server and its children, without mapped files."""
    return sum(
        usage.rss - usage.shared for usage in (p.memory_info() for p in [server, *server.children(recursive=True)])
    )


async def soak(arguments: argparse.Namespace) -> bool:
    """Prints the figures, and says whether the server passed."""
    root = f"http://127.0.0.1:{arguments.port}"
    server = psutil.Process(arguments.pid)
    record = Record()
    client = openai.AsyncOpenAI(base_url=f"{root}/v1", api_key="none", max_retries=0)
    start = time.monotonic()
    visits = asyncio.gather(
        *(visit(client, random.Random(i), start + arguments.seconds, record) for i in range(arguments.clients))
    )
    await asyncio.sleep(arguments.seconds / 3)
    warm = private_bytes(server)
    await visits
    seconds = time.monotonic() - start
    end = private_bytes(server)

    sample = random.Random(0).sample(record.answers, min(_COMPARED, len(record.answers)))
    same = sum([(await complete(client, prompt, tokens))[0] == text for prompt, tokens, text in sample])
    counts = re.findall(
        r"^\S+:num_(?:preemptions|retracted_requests)_total\S* (\S+)",
        httpx.get(f"{root}/metrics", follow_redirects=True).text,
        re.M,
    )
    preempted = sum(map(float, counts))
    percentiles = statistics.quantiles(record.latencies, n=100)
    print(
        f"{len(record.answers)} answered, {record.dropped} dropped, {len(record.failures)} failed, "
        f"{preempted:.0f} preempted. "
        f"{record.tokens / seconds:.1f} tokens/s. "
        f"Latency: median {percentiles[49]:.1f} s, 99th percentile {percentiles[98]:.1f} s. "
        f"Private memory: {warm / 1e6:.0f} MB after a third of the time, {end / 1e6:.0f} MB at the end. "
        f"{same} of {len(sample)} answers equal the idle server's.",
        *record.failures[:3],
        sep="\n",
    )
    return not record.failures and preempted > 0 and end < warm * _MAX_GROWTH and same == len(sample)


def main() -> None:
    """Exits with 1 if the server failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--pid", type=int, required=True, help="the server's, to watch its memory")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    sys.exit(not asyncio.run(soak(parser.parse_args())))


if __name__ == "__main__":
    main()
