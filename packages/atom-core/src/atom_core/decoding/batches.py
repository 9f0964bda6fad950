"""Makes the tensors of a step from its requests' tokens and pages."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atom_core.decoding.request import Pages
from atom_core.layers.attention.cross import CrossPlan
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.long_context import RopeRun
from atom_core.runtime.lora import Lora, LoraRun
from atom_core.runtime.step import CachePlan, PagedBatch, Step

PADDING = -1


class Chunk(NamedTuple):
    """New tokens of one request."""

    token_ids: Sequence[int] | NDArray[Any]
    start: int
    """How many tokens before these are already in the request's pages."""
    pages: Pages
    has_drafts: bool = False
    lora: Lora | None = None
    rope_length: int | None = None
    """Its request's, in a model with a `length_rule`. None suits a whole prompt, and a decode."""
    prompt_len: int | None = None
    """Its request's. `PagedBatch.prompt_lens` has these if every chunk does."""

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.arange(self.start, self.start + len(self.token_ids))


class CacheGroup(NamedTuple):
    """Caches that share a page table."""

    plans: Mapping[str, CachePlan]
    """What `new_plans` has made for them."""
    page_size: int

    @property
    def distinct_plans(self) -> list[CachePlan]:
        return list(dict.fromkeys(self.plans.values()))

    @property
    def is_cross(self) -> bool:
        """Whether a request's pages hold its recording, and not its tokens."""
        return isinstance(next(iter(self.plans.values()), None), CrossPlan)

    def update(self, batch: PagedBatch) -> None:
        for plan in self.distinct_plans:
            plan.update(batch)


def step_of(model: LanguageModel, chunks: Sequence[Chunk], plans: Mapping[str, CachePlan]) -> Step:
    """A step of text alone."""
    device = model.context.device
    counts = [len(chunk.token_ids) for chunk in chunks]
    return Step(
        _joined([chunk.token_ids for chunk in chunks], device),
        _joined([chunk.positions for chunk in chunks], device),
        plans,
        sequence_ends=_joined([list(accumulate(counts))], device),
        loras=[LoraRun(chunk.lora, count) for chunk, count in zip(chunks, counts, strict=True)],
        rope_runs=_rope_runs(model, chunks),
    )


def batch_of(chunks: Sequence[Chunk], page_size: int, device: torch.device) -> PagedBatch:
    """Where the chunks write and read caches with pages of this size."""
    pages = page_table([chunk.pages for chunk in chunks])
    slots = []
    for chunk, own_pages in zip(chunks, pages, strict=True):
        page_indexes, offsets = np.divmod(chunk.positions, page_size)
        slots.append(own_pages[: len(chunk.pages)][page_indexes] * page_size + offsets)
    has_drafts = [chunk.has_drafts for chunk in chunks]
    prompt_lens = [chunk.prompt_len for chunk in chunks]
    return PagedBatch(
        query_starts=_joined([[0, *accumulate(len(chunk.token_ids) for chunk in chunks)]], device),
        context_lens=_joined([[chunk.start + len(chunk.token_ids) for chunk in chunks]], device),
        page_table=torch.from_numpy(pages).to(device),
        slots=_joined(slots, device),
        has_drafts=torch.tensor(has_drafts, device=device) if any(has_drafts) else None,
        prompt_lens=None if None in prompt_lens else _joined([prompt_lens], device),
    )


def page_table(tables: Sequence[Pages]) -> NDArray[np.int64]:
    """One row for each request, padded to the longest."""
    padded = np.full((len(tables), max([1, *map(len, tables)])), PADDING, np.int64)
    for row, pages in zip(padded, tables, strict=True):
        row[: len(pages)] = pages
    return padded


def _rope_runs(model: LanguageModel, chunks: Sequence[Chunk]) -> list[RopeRun]:
    rule = model.length_rule
    if rule is None:
        return []
    runs = []
    for chunk in chunks:
        num_tokens = len(chunk.token_ids)
        as_whole_prompt = 0 if chunk.start else rule.rope_length(num_tokens, num_tokens)
        runs.append(RopeRun(chunk.rope_length or as_whole_prompt, num_tokens))
    return runs


def _joined(parts: Sequence[Any], device: torch.device) -> Tensor:
    values = np.concatenate([np.asarray(part, np.int64) for part in parts or [()]])
    return torch.from_numpy(values).to(device)
