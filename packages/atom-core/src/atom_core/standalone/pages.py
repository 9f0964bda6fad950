"""The least that a host must do: own the caches, and describe each step."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atom_core.decoding.batches import CacheGroup, Chunk, batch_of, step_of
from atom_core.decoding.request import Pages
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import PagedBatch, Step


def page_size_for(model: LanguageModel) -> int:
    """64 tokens, or more where a cache's rows each stand for a block of tokens."""
    return math.lcm(64, *(spec.tokens_per_row for spec in model.cache_specs.values()))


class PagePool:
    """Caches for one model, and their plans. A model computes on the pool that was made or bound last."""

    def __init__(
        self, model: LanguageModel, pages: int, page_size: int, state_by_page: bool = False, state_pages: int = 0
    ) -> None:
        """A request's recurrent state goes by its first page, or with `state_by_page` by the page of its last token.

        With `state_pages`, only that many of the first pages have room for it. Its recording goes by its first page.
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
            shape = (pages, spec.num_kv_heads, spec.length or page_size // spec.tokens_per_row)
            self._caches[name] = [empty(*shape, width, dtype=spec.dtype).transpose(1, 2) for width in spec.widths]
        self.bind()
        states = [name for name, spec in specs.items() if spec.kind == "state"]
        cross = [name for name, spec in specs.items() if spec.kind == "cross"]
        paged = [name for name in specs if name not in (*states, *cross)]
        sizes = [(paged, page_size), (states, page_size if state_by_page else ONE_PAGE)]
        if cross:
            sizes.append((cross, specs[cross[0]].length))
        self.groups = [CacheGroup(model.new_plans(names, size), size) for names, size in sizes if names]
        """A request has the same pages in each."""
        self._plans = {name: plan for group in self.groups for name, plan in group.plans.items()}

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

    def listen(self, features: Tensor | None, pages: Pages) -> None:
        """Before the first chunk of the request that has these pages, in a model that takes audio."""
        self._model.listen(features, self.groups[-1].plans, torch.as_tensor(pages))

    def plan(self, batch: PagedBatch) -> None:
        for group in self.groups:
            group.update(batch)

    def describe(self, chunks: Sequence[Chunk]) -> tuple[Step, PagedBatch]:
        """What a host would make of these chunks."""
        return step_of(self._model, chunks, self._plans), batch_of(chunks, self._page_size, self._model.context.device)
