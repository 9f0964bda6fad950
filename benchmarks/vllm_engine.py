"""Times the vLLM of whichever environment runs this: one round for each line on standard input.

It imports nothing of ATOM, so that the same code measures vLLM's own CPU back end.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from itertools import count, cycle, islice
from pydoc_data.topics import topics
from typing import Any

from benchmarks.workload import BATCH, CONTEXT_TOKENS, DECODE_TOKENS, PREFILL_TOKENS, Rates


class Engine:
    def __init__(self, model: str, dtype: str) -> None:
        from vllm import LLM

        self._llm = LLM(
            model,
            dtype=dtype,
            enable_prefix_caching=False,
            max_model_len=1024,
            kv_cache_memory_bytes=1 << 30,
            enforce_eager=True,
        )
        # Python's own manual: real text that every machine has.
        text = " ".join(" ".join(topics.values()).split())[:200_000]
        self._text: Iterator[int] = cycle(self._llm.get_tokenizer().encode(text))
        self._ids = map(str, count())

    def round(self) -> Rates:
        start = time.perf_counter()
        self._run(1, PREFILL_TOKENS, 1)
        return Rates(PREFILL_TOKENS / (time.perf_counter() - start), self._decode_rate(1), self._decode_rate(BATCH))

    def _decode_rate(self, requests: int) -> float:
        """From the moment when every request has its first token, to the end."""
        progress = self._run(requests, CONTEXT_TOKENS, DECODE_TOKENS + 1)
        start, before = next((moment, lengths) for moment, lengths in progress if len(lengths) == requests)
        end, after = progress[-1]
        return (sum(after) - sum(before)) / (end - start)

    def _run(self, requests: int, prompt_tokens: int, new_tokens: int) -> list[tuple[float, list[int]]]:
        from vllm import SamplingParams

        engine: Any = self._llm.llm_engine
        for _ in range(requests):
            prompt = {"prompt_token_ids": list(islice(self._text, prompt_tokens))}
            engine.add_request(
                next(self._ids), prompt, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
            )
        lengths: dict[str, int] = {}
        progress = []
        while engine.has_unfinished_requests():
            lengths |= {output.request_id: len(output.outputs[0].token_ids) for output in engine.step()}
            progress.append((time.perf_counter(), list(lengths.values())))
        return progress


def main() -> None:
    # vLLM logs to standard output, which here carries the results.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine = Engine(*sys.argv[1:])
    for _ in sys.stdin:
        print(json.dumps(engine.round()), file=results, flush=True)


if __name__ == "__main__":
    main()
