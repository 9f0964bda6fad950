"""A step of one token for each request, as one replay from those tokens to the next."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from atom_core.decoding.batches import CacheGroup
from atom_core.decoding.request import Work
from atom_core.decoding.sampler import Row, Sampler
from atom_core.kernels.features import Feature
from atom_core.layers.buffers import Buffer
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.lora import LoraRun
from atom_core.runtime.step import Step

_LEAST_TABLE_WIDTH = 256


class ReplayedDecode:
    """Records the plans, the model, its output layer and the sampler together."""

    def __init__(self, model: LanguageModel, groups: Sequence[CacheGroup], sampler: Sampler) -> None:
        self._model = model
        self._groups = groups
        self._sampler = sampler
        self._plans = {name: plan for group in groups for name, plan in group.plans.items()}
        device = model.context.device
        self._page_tables = [Buffer(sampler.max_rows, torch.int32, device) for _ in groups]
        self._logits = Buffer(sampler.max_rows, torch.float32, device)
        ranks = model.context.groups
        needs_python = model.on_transformers or model.length_rule or ranks.pp.size * ranks.pcp.size > 1
        self._is_possible = Feature.PLANS_IN_REPLAY in model.kernels.features and not needs_python

    def takes(self, work: Sequence[Work]) -> bool:
        """`work` must be one decode for each request."""
        wants_hidden = any(one.request.wants_hidden for one in work)
        return self._is_possible and len(work) <= self._sampler.max_rows and not wants_hidden

    @contextlib.contextmanager
    def loaded(self, work: Sequence[Work], across_dp: Sequence[int] | None) -> Iterator[Callable[[], list[int]]]:
        """Gives what runs the next step and returns its tokens. Each must be added to its request before another."""
        model = self._model
        requests = [one.request for one in work]
        rows = [Row(one.request, one.request.length, None if one.masks is None else one.masks[0]) for one in work]
        sampler_shape = self._sampler.load(rows)
        lengths = self._sampler.lengths
        tables = [self._page_table(index, work) for index in range(len(self._groups))]
        step = Step(
            torch.from_numpy(np.array([request.token_ids[request.num_computed] for request in requests])),
            torch.from_numpy(np.array([request.num_computed + request.position_shift for request in requests])),
            self._plans,
            tokens_across_dp=across_dp,
            loras=[LoraRun(request.lora, 1) for request in requests],
        )
        token_ids = model.context.buffers.token_ids(len(work))

        def ops() -> Tensor:
            for group, table in zip(self._groups, tables, strict=True):
                for plan in group.distinct_plans:
                    model.kernels.plan_decode(plan, lengths, table, group.page_size)
            self._sampler.run(token_ids, model.logits_in(self._logits, model.compute(step)))
            return token_ids

        with model.loaded(step) as model_shape:
            shape = (model_shape, sampler_shape, *(table.shape[1] for table in tables))
            counters = (lengths.numpy(), model.context.buffers.positions(len(work), *model.position_axes).numpy())
            new_tokens = token_ids.numpy()

            def next_step() -> list[int]:
                model.replays.run(shape, ops)
                for counter in counters:
                    counter += 1
                tokens: list[int] = new_tokens.tolist()
                return tokens

            yield next_step

    def _page_table(self, group: int, work: Sequence[Work]) -> Tensor:
        tables = [one.request.pages[group] for one in work]
        # Few widths, since each needs a recording of its own.
        width = max(_LEAST_TABLE_WIDTH, 1 << (max(map(len, tables)) - 1).bit_length())
        table = self._page_tables[group](len(work), width)
        for row, pages in zip(table.numpy(), tables, strict=True):
            row[: len(pages)] = pages
            row[len(pages) : len(pages) + 1] = -1  # so that a step beyond them raises
        return table
