"""What default drafts gain, and what they cost where they cannot gain.

Two decode loops, with drafts and without, share one model and answer the same requests. They take turns after every
burst, so that the machine's moods slow both alike.
"""

import argparse
import gc
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Request, Work
from atom_core.runtime.sampling import Sampling
from atom_core.speculation.loading import load_speculator
from atom_core.speculation.records import DEFAULT_HEAD
from atom_core.standalone.pages import PagePool
from benchmarks import mla_model, random_weights
from benchmarks.client import load_tokenizer
from benchmarks.jobs import JOBS, Passages
from benchmarks.models import FILES, MODELS
from benchmarks.workload import BATCH

_PAGE_SIZE = 64
_PAGES_EACH = 6
_WITH_HEAD = "MTP"
_HEAD_CONFIG = mla_model.CONFIG | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
    "num_hidden_layers": 27,
    "hidden_size": 768,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "intermediate_size": 4096,
    "moe_intermediate_size": 256,
    "n_routed_experts": 24,
}
"""DeepSeek-V2-Lite's depth, at a smaller width."""


@dataclass(frozen=True)
class Case:
    """Requests that run at once."""

    title: str
    job: str
    num_requests: int = 1
    temperature: float = 0


CASES = {
    "nothing": Case("Nothing to accept", "greedy", temperature=10),
    "batch": Case(f"Chat at batch {BATCH}", "greedy", BATCH),
    "batch-nothing": Case(f"Nothing to accept at batch {BATCH}", "greedy", BATCH, temperature=10),
    "chat": Case("Chat", "greedy"),
    "rewrite": Case("Rewriting a text", "rewrite"),
}


class Side:
    """One loop, with pages of its own and a clock that runs only during its decodes."""

    def __init__(self, loop: DecodeLoop, num_groups: int, first_page: int) -> None:
        self._loop = loop
        self._num_groups = num_groups
        self._first_page = first_page
        self.requests: list[Request] = []
        self.seconds = 0.0

    @property
    def num_tokens(self) -> int:
        return sum(request.length for request in self.requests)

    @property
    def running(self) -> list[Request]:
        return [request for request in self.requests if request.length < request.max_length]

    def start(self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling], new_tokens: int) -> None:
        """Computes the prompts, and resets the clock."""
        self.requests = []
        self.seconds = 0.0
        for row, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            first = self._first_page + row * _PAGES_EACH
            pages = [range(first, first + _PAGES_EACH)] * self._num_groups
            length = len(prompt)
            request = Request(prompt, length, length + 1 + new_tokens, pages, row=row, sampling=sampling, scope=self)
            self._loop.step([Work(request, length)])
            self.requests.append(request)

    def burst(self) -> None:
        work = [Work(request, 1) for request in self.running]
        start = time.perf_counter()
        self._loop.step(work, may_burst=True)
        self.seconds += time.perf_counter() - start


class Comparison:
    """Of one model."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        has_head = name == _WITH_HEAD
        source = _head_checkpoint() if has_head else name
        folder = locate(source, tokenizer=True)
        self._tokenizer = AutoTokenizer.from_pretrained(locate(source, weights=False, tokenizer=True))
        self._passages = Passages(load_tokenizer(source))
        backbone = Backbone(images=False, speculation="head" if has_head else None, max_requests=BATCH)
        self._model = backbone.build(Config.read(locate(source, weights=False)), torch.bfloat16)
        plan_load(self._model, folder).bind(self._model.context.device)
        self._backbone = backbone
        self._pool = PagePool(self._model, 2 * BATCH * _PAGES_EACH, _PAGE_SIZE)

    def run(self, case: Case, rounds: int, new_tokens: int) -> str:
        """A row of the table. The drafter starts afresh, and a first round, in which steps are recorded, is dropped."""
        plain, drafting = self._sides()
        gc.freeze()  # as vLLM does. One collection of all that has been imported would take longer than many steps.
        indices = count()
        seconds = []
        for _ in range(1 + rounds):
            own = [next(indices) for _ in range(case.num_requests)]
            prompts = [self._prompt(case, index) for index in own]
            samplings = [Sampling(temperature=case.temperature, seed=index) for index in own]
            for side in (plain, drafting):
                side.start(prompts, samplings, new_tokens)
            while unfinished := [side for side in (plain, drafting) if side.running]:
                min(unfinished, key=lambda side: side.num_tokens).burst()
            for one, other in zip(plain.requests, drafting.requests, strict=True):
                if (one.token_ids != other.token_ids)[: one.max_length].any():
                    raise RuntimeError("Drafts have changed an answer.")
            seconds.append((plain.seconds, drafting.seconds))
        without, with_drafts = (sum(own) for own in zip(*seconds[1:], strict=True))
        error = statistics.stdev(first / second for first, second in seconds[1:]) / math.sqrt(rounds)
        tokens = rounds * case.num_requests * new_tokens
        rates = f"{tokens / without:.1f} | {tokens / with_drafts:.1f}"
        return f"| {case.title} | {rates} | {without / with_drafts:.3f} ± {error:.3f} |"

    def _sides(self) -> tuple[Side, Side]:
        groups = self._pool.groups
        speculator = None
        if self._model.mtp:
            speculator = load_speculator(DEFAULT_HEAD, self._backbone, self._model)
            speculator.allocate(2 * BATCH * _PAGES_EACH, _PAGE_SIZE)
        plain = DecodeLoop(self._model, groups, may_draft=False)
        drafting = DecodeLoop(self._model, groups, speculator=speculator)
        return Side(plain, len(groups), 0), Side(drafting, len(groups), BATCH * _PAGES_EACH)

    def _prompt(self, case: Case, index: int) -> list[int]:
        (chat,) = JOBS[case.job].requests(self._passages, index)
        ids: list[int] = self._tokenizer.apply_chat_template(
            chat["messages"], add_generation_prompt=True, return_dict=False
        )
        return ids


def _head_checkpoint() -> Path:
    """Random weights, so its head is never right."""
    from transformers import AutoTokenizer

    folder = FILES / _WITH_HEAD
    if not (folder / "tokenizer.json").exists():
        random_weights.save(_HEAD_CONFIG, folder, with_head=True)
        AutoTokenizer.from_pretrained(MODELS["SmolLM2-360M"]).save_pretrained(folder)
    return folder


def main() -> None:
    """Prints a table for each model. A ratio comes with its standard error over the rounds, whose prompts differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    models = [MODELS["SmolLM2-1.7B"], MODELS["Granite 1B"], _WITH_HEAD]
    parser.add_argument("models", nargs="*", default=models, help=f"GGUF files, folders, hub names or {_WITH_HEAD}")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, choices=range(2, 5), default=4)
    parser.add_argument("--tokens", type=int, choices=range(16, 129, 16), default=128, help="in each answer")
    arguments = parser.parse_args()
    for name in arguments.models:
        comparison = Comparison(name)
        print(f"\n| {Path(name).name} | Without drafts, tokens/s | With them | Ratio |\n|---|--:|--:|--:|")
        for case in arguments.cases:
            print(comparison.run(CASES[case], arguments.rounds, arguments.tokens), flush=True)


if __name__ == "__main__":
    main()
