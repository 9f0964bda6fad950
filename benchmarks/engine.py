"""Times a host in whichever environment runs this: one round for each line on standard input, "all" or "decode".

It imports nothing of ATOM, so that the same code measures vLLM's own CPU back end.
"""

import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Any

from benchmarks.processes import answerer
from benchmarks.workload import BATCH, CONTEXT_TOKENS, DECODE_TOKENS, PREFILL_TOKENS, TEXT, Rates

_LONGEST = 1024


class Engine(ABC):
    """A host, and the timing of the workload on it."""

    temperature = 0.0
    """For the requests to come."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._text = cycle(tokenizer.encode(TEXT))

    @abstractmethod
    def stream(self, prompts: list[list[int]], new_tokens: int) -> Iterator[tuple[object, int]]:
        """Generation: a request, and how many tokens it has, each time that it gets one."""

    def round(self, decode_only: bool) -> Rates:
        if decode_only:
            return Rates(math.nan, self._decode_rate(1), math.nan)
        start = time.perf_counter()
        self._run(self._prompts(1, PREFILL_TOKENS), 1)
        return Rates(PREFILL_TOKENS / (time.perf_counter() - start), self._decode_rate(1), self._decode_rate(BATCH))

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return [list(islice(self._text, length)) for _ in range(count)]

    def _decode_rate(self, requests: int) -> float:
        return self.decode_rate(self._prompts(requests, CONTEXT_TOKENS), DECODE_TOKENS)

    def decode_rate(self, prompts: list[list[int]], new_tokens: int) -> float:
        """From the moment when every request has its first token, to the end."""
        progress = self._run(prompts, new_tokens + 1)
        start, before = next((moment, lengths) for moment, lengths in progress if len(lengths) == len(prompts))
        end, after = progress[-1]
        return (sum(after) - sum(before)) / (end - start)

    def _run(self, prompts: list[list[int]], new_tokens: int) -> list[tuple[float, list[int]]]:
        lengths = {}
        progress = []
        for request, length in self.stream(prompts, new_tokens):
            lengths[request] = length
            progress.append((time.perf_counter(), list(lengths.values())))
        return progress


class Vllm(Engine):
    """vLLM, stepped through its engine."""

    lora_request: object = None
    """For the requests to come."""

    def __init__(self, model: str, dtype: str, **options: object) -> None:
        import torch
        from vllm import LLM

        llm = LLM(
            model,
            dtype=dtype,
            enable_prefix_caching=False,
            max_model_len=_LONGEST,
            max_num_batched_tokens=BATCH * CONTEXT_TOKENS,  # so that a batch's requests start to decode together
            kv_cache_memory_bytes=1 << 30,
            enforce_eager=not torch.cuda.is_available(),
            **options,
        )
        super().__init__(llm.get_tokenizer())
        self._engine = llm.llm_engine
        self._ids = map(str, count())

    def stream(self, prompts: list[list[int]], new_tokens: int) -> Iterator[tuple[object, int]]:
        from vllm import SamplingParams

        for prompt in prompts:
            sampling = SamplingParams(temperature=self.temperature, max_tokens=new_tokens, ignore_eos=True)
            self._engine.add_request(
                next(self._ids), {"prompt_token_ids": prompt}, sampling, lora_request=self.lora_request
            )
        while self._engine.has_unfinished_requests():
            yield from ((output.request_id, len(output.outputs[0].token_ids)) for output in self._engine.step())


class Sglang(Engine):
    """SGLang's offline engine."""

    def __init__(self, model: str, dtype: str, **options: object) -> None:
        import sglang

        self._engine = sglang.Engine(
            model_path=model,
            dtype=dtype,
            disable_radix_cache=True,
            context_length=_LONGEST,
            chunked_prefill_size=BATCH * CONTEXT_TOKENS,
            max_total_tokens=BATCH * _LONGEST,
            **options,
        )
        super().__init__(self._engine.tokenizer_manager.tokenizer)

    def stream(self, prompts: list[list[int]], new_tokens: int) -> Iterator[tuple[object, int]]:
        sampling = {"temperature": self.temperature, "max_new_tokens": new_tokens, "ignore_eos": True}
        for output in self._engine.generate(input_ids=prompts, sampling_params=sampling, stream=True):
            yield output["meta_info"]["id"], output["meta_info"]["completion_tokens"]


def main() -> None:
    """Answers each line with the rates of one round, as JSON."""
    answer = answerer()
    host, model, dtype, *pairs = sys.argv[1:]
    engine = Vllm(model, dtype, **dict(pair.split("=") for pair in pairs)) if host == "vllm" else Sglang(model, dtype)
    for line in sys.stdin:
        answer(engine.round(line.strip() == "decode"))


if __name__ == "__main__":
    main()
