"""The least that a host must do: own the caches, and describe each step."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from atom_core.layers.causal_lm import CausalLM
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import PagedBatch, Step


@dataclass(frozen=True)
class Chunk:
    """New tokens of one request."""

    token_ids: Sequence[int]
    start: int
    """How many tokens before these are already in the request's pages."""
    pages: Sequence[int]
    tentative: bool = False


def page_size_for(model: CausalLM) -> int:
    return math.lcm(64, *(spec.tokens_per_row for spec in model.cache_specs.values()))


@torch.inference_mode()
def rehearse(model: CausalLM) -> None:
    """The largest step and the smallest, on caches of their own. All buffers then exist, and kernels are chosen."""
    size, most = page_size_for(model), model.context.max_tokens
    pages = range(-(-most // size))
    pool = PagePool(model, len(pages), size)
    for tokens in (most, 1):
        (hidden,) = pool.run([Chunk([0] * tokens, 0, pages)])
        if model.context.groups.is_last_stage:
            model.logits(hidden[:1])


class PagePool:
    """Caches for one model, and their plans. A model computes on the pool that was made or bound last."""

    def __init__(self, model: CausalLM, pages: int, page_size: int) -> None:
        self._model = model
        self._page_size = page_size
        specs, empty = model.cache_specs, functools.partial(torch.empty, device=model.context.device)
        self._caches: dict[str, list[Tensor]] = {}
        for name, spec in specs.items():
            if spec.kind == "state":
                self._caches[name] = [empty(pages, width, dtype=spec.dtype) for width in spec.widths]
                continue
            if page_size % spec.tokens_per_row:
                raise ValueError(f"{name} needs pages of a multiple of {spec.tokens_per_row} tokens.")
            shape = (pages, spec.heads, page_size // spec.tokens_per_row)
            self._caches[name] = [empty(*shape, width, dtype=spec.dtype).transpose(1, 2) for width in spec.widths]
        self.bind()
        # A request's state goes by the number of its first page.
        states = [name for name, spec in specs.items() if spec.kind == "state"]
        self._plans = model.new_plans([name for name in specs if name not in states], page_size)
        self._plans |= model.new_plans(states, ONE_PAGE)

    def bind(self) -> None:
        for name, tensors in self._caches.items():
            self._model.bind_cache(name, *tensors)

    def run(self, chunks: Sequence[Chunk]) -> Sequence[Tensor]:
        """One step. Returns the hidden states of each chunk, valid until the next."""
        step, batch = self.describe(chunks)
        self.plan(batch)
        hidden: Tensor = self._model(step)
        return hidden.split_with_sizes([len(chunk.token_ids) for chunk in chunks])

    def plan(self, batch: PagedBatch) -> None:
        for plan in set(self._plans.values()):
            plan.update(batch)

    def describe(self, chunks: Sequence[Chunk]) -> tuple[Step, PagedBatch]:
        lengths = [len(chunk.token_ids) for chunk in chunks]
        places = [(chunk, chunk.start + offset) for chunk in chunks for offset in range(len(chunk.token_ids))]
        widest, size = max((len(chunk.pages) for chunk in chunks), default=0), self._page_size
        tables = [[*chunk.pages, *[-1] * (widest - len(chunk.pages))] for chunk in chunks]
        batch = PagedBatch(
            query_starts=self._tensor([0, *accumulate(lengths)]),
            context_lens=self._tensor([chunk.start + len(chunk.token_ids) for chunk in chunks]),
            page_table=self._tensor(tables).view(len(chunks), widest),
            slots=self._tensor([chunk.pages[position // size] * size + position % size for chunk, position in places]),
            tentative=self._tensor(tentative).bool()
            if any(tentative := [chunk.tentative for chunk in chunks])
            else None,
        )
        token_ids = self._tensor([token for chunk in chunks for token in chunk.token_ids])
        return Step(token_ids, self._tensor([position for _, position in places]), self._plans), batch

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._model.context.device)
