"""What a long prompt does to a stream on a running server, and what the stream costs that prompt."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from openai import OpenAI


class Race(NamedTuple):
    """A prompt beside a stream."""

    prompt_seconds: float
    gaps: list[float]
    """The seconds between the stream's tokens, from the last before the prompt to the first after it."""


def prefill_seconds(client: OpenAI, model: str, length: int) -> float:
    """For a new prompt, which no prefix cache can know."""
    start = time.perf_counter()
    client.completions.create(model=model, prompt=random.choices(range(100, 190), k=length), max_tokens=1)
    return time.perf_counter() - start


def race(client: OpenAI, model: str, length: int) -> Race:
    """Sends the prompt once the stream has begun."""
    stream = client.completions.create(
        model=model,
        prompt="Once upon a time",
        max_tokens=400,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    with stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        arrivals = [time.perf_counter()]
        prompt = pool.submit(prefill_seconds, client, model, length)
        for _ in stream:
            arrivals.append(time.perf_counter())
            if prompt.done():
                break
    return Race(prompt.result(), [later - earlier for earlier, later in pairwise(arrivals)])


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"http://127.0.0.1:{arguments.port}/v1", api_key="none", max_retries=0)
    model = client.models.list().data[0].id
    prefill_seconds(client, model, 16)  # to warm up
    races = []
    alone = []
    for _ in range(arguments.rounds):
        races.append(race(client, model, arguments.tokens))
        alone.append(prefill_seconds(client, model, arguments.tokens))
    beside = median(each.prompt_seconds for each in races)
    longest_wait = max(gap for each in races for gap in each.gaps)
    print("| Prompt alone, s | Beside a stream, s | The stream's longest wait, s |\n|--:|--:|--:|")
    print(f"| {median(alone):.1f} | {beside:.1f} | {longest_wait:.2f} |")


if __name__ == "__main__":
    main()
