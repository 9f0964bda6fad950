"""The least that a host must do: own the caches, and describe each step."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.long_context import RopeRun
from atom_core.runtime.lora import Lora, LoraRun
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import PagedBatch, Step


@dataclass(frozen=True)
class Chunk:
    """New tokens of one request."""

    token_ids: Sequence[int]
    start: int
    """How many tokens before these are already in the request's pages."""
    pages: Sequence[int]
    has_drafts: bool = False
    lora: Lora | None = None
    rope_length: int | None = None
    """Its request's, in a model with a `length_rule`. None suits a whole prompt, and a decode."""


def page_size_for(model: LanguageModel) -> int:
    """64 tokens, or more where a cache's rows each stand for a block of tokens."""
    return math.lcm(64, *(spec.tokens_per_row for spec in model.cache_specs.values()))


class PagePool:
    """Caches for one model, and their plans. A model computes on the pool that was made or bound last."""

    def __init__(
        self, model: LanguageModel, pages: int, page_size: int, state_by_page: bool = False, state_pages: int = 0
    ) -> None:
        """A request's recurrent state goes by its first page, or with `state_by_page` by the page of its last token.

        With `state_pages`, only that many of the first pages have room for it.
        """
        self._model = model
        self._page_size = page_size
        specs = model.cache_specs | model.draft_cache_specs
        empty = functools.partial(torch.empty, device=model.context.device)
        self._caches: dict[str, list[Tensor]] = {}
        for name, spec in specs.items():
            if spec.kind == "state":
                self._caches[name] = [empty(state_pages or pages, width, dtype=spec.dtype) for width in spec.widths]
                continue
            if page_size % spec.tokens_per_row:
                raise ValueError(f"{name} needs pages of a multiple of {spec.tokens_per_row} tokens.")
            shape = (pages, spec.num_kv_heads, page_size // spec.tokens_per_row)
            self._caches[name] = [empty(*shape, width, dtype=spec.dtype).transpose(1, 2) for width in spec.widths]
        self.bind()
        states = [name for name, spec in specs.items() if spec.kind == "state"]
        self._plans = model.new_plans([name for name in specs if name not in states], page_size)
        self._plans |= model.new_plans(states, page_size if state_by_page else ONE_PAGE)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensors in self._caches.values() for tensor in tensors]

    def bind(self) -> None:
        for name, tensors in self._caches.items():
            self._model.bind_cache(name, *tensors)

    def unbind(self) -> None:
        """So that the caches are freed with this pool."""
        for name in self._caches:
            self._model.unbind_cache(name)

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
        """What a host would make of these chunks."""
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            for position in range(chunk.start, chunk.start + len(chunk.token_ids)):
                page, offset = divmod(position, self._page_size)
                positions.append(position)
                slots.append(chunk.pages[page] * self._page_size + offset)
        max_pages = max((len(chunk.pages) for chunk in chunks), default=0)
        page_table = [[*chunk.pages, *[-1] * (max_pages - len(chunk.pages))] for chunk in chunks]
        has_drafts = [chunk.has_drafts for chunk in chunks]
        batch = PagedBatch(
            query_starts=self._tensor([0, *accumulate(len(chunk.token_ids) for chunk in chunks)]),
            context_lens=self._tensor([chunk.start + len(chunk.token_ids) for chunk in chunks]),
            page_table=self._tensor(page_table).view(len(chunks), max_pages),
            slots=self._tensor(slots),
            has_drafts=self._tensor(has_drafts).bool() if any(has_drafts) else None,
        )
        step = Step(
            self._tensor(token_ids),
            self._tensor(positions),
            self._plans,
            sequence_ends=batch.query_starts[1:],
            loras=[LoraRun(chunk.lora, len(chunk.token_ids)) for chunk in chunks],
            rope_runs=self._rope_runs(chunks),
        )
        return step, batch

    def _rope_runs(self, chunks: Sequence[Chunk]) -> list[RopeRun]:
        rule = self._model.length_rule
        if rule is None:
            return []
        runs = []
        for chunk in chunks:
            num_tokens = len(chunk.token_ids)
            as_whole_prompt = 0 if chunk.start else rule.rope_length(num_tokens, num_tokens)
            runs.append(RopeRun(chunk.rope_length or as_whole_prompt, num_tokens))
        return runs

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._model.context.device)
