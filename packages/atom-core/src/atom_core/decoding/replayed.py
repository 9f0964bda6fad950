"""A step of decodes and drafts, as one replay from those tokens to the next."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from atom_core.decoding.batches import CacheGroup
from atom_core.decoding.request import Work
from atom_core.decoding.sampler import Sampler, rows_of
from atom_core.kernels.features import Feature
from atom_core.layers.attention.cross import CrossPlan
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
        self._query_starts = Buffer(sampler.max_rows + 1, torch.int64, device)
        self._has_state = any(spec.kind == "state" for spec in model.cache_specs.values())
        ranks = model.context.groups
        needs_python = model.on_transformers or model.length_rule or ranks.pp.size * ranks.pcp.size > 1
        self._is_possible = Feature.PLANS_IN_REPLAY in model.kernels.features and not needs_python

    def takes(self, work: Sequence[Work]) -> bool:
        """`work` must be only decodes and their drafts."""
        if any(one.request.wants_hidden or (one.drafts and self._has_state) for one in work):
            return False
        return self._is_possible and sum(one.num_tokens for one in work) <= self._sampler.max_rows

    @contextlib.contextmanager
    def steps(self, across_dp: Sequence[int] | None) -> Iterator[Callable[[Sequence[Work]], list[int]]]:
        """Gives what runs a step, and returns each row's token. All steps must be of the same requests."""
        with contextlib.ExitStack() as stack:
            next_step: Callable[[], list[int]] | None = None
            next_length = 0

            def run(work: Sequence[Work]) -> list[int]:
                nonlocal next_step, next_length
                is_plain = not any(one.drafts or one.masks is not None for one in work)
                # After a plain step, all that the next needs is already in the buffers.
                if not (next_step and is_plain and work[0].request.length == next_length):
                    stack.close()
                    next_step = stack.enter_context(self._loaded(work, across_dp))
                next_length = work[0].request.length + 1 if is_plain else 0
                return next_step()

            yield run

    @contextlib.contextmanager
    def _loaded(self, work: Sequence[Work], across_dp: Sequence[int] | None) -> Iterator[Callable[[], list[int]]]:
        """Its shape depends on the count of rows, and not on that of requests: those after the last are empty."""
        model = self._model
        rows = [row for one in work for row in rows_of(one)]
        sampler_shape = self._sampler.load(rows)
        lengths = self._sampler.lengths
        query_starts = self._query_starts(len(rows) + 1)
        query_starts.numpy()[:] = [
            0,
            *accumulate(one.num_tokens for one in work),
            *[len(rows)] * (len(rows) - len(work)),
        ]
        tables = [self._page_table(index, work, len(rows)) for index in range(len(self._groups))]
        step = Step(
            torch.from_numpy(np.array([row.request.token_ids[row.length - 1] for row in rows])),
            torch.from_numpy(np.array([row.length - 1 + row.request.position_shift for row in rows])),
            self._plans,
            tokens_across_dp=across_dp,
            loras=[LoraRun(one.request.lora, one.num_tokens) for one in work],
        )
        token_ids = model.context.buffers.token_ids(len(rows))

        def ops() -> Tensor:
            for group, table in zip(self._groups, tables, strict=True):
                for plan in group.distinct_plans:
                    if isinstance(plan, CrossPlan):
                        plan.plan_decode(model.kernels, table)
                    else:
                        model.kernels.plan_decode(plan, lengths, query_starts, table, group.page_size)
            self._sampler.run(token_ids, model.logits_in(self._logits, model.compute(step)))
            return token_ids

        with model.loaded(step) as model_shape:
            shape = (model_shape, sampler_shape, *(table.shape[1] for table in tables))
            counters = (lengths.numpy(), model.context.buffers.positions(len(rows), *model.position_axes).numpy())
            new_tokens = token_ids.numpy()
            has_drafts = len(rows) > len(work)

            def next_step() -> list[int]:
                model.replays.run(shape, ops, recurs=has_drafts)
                for counter in counters:
                    counter += 1
                tokens: list[int] = new_tokens.tolist()
                return tokens

            yield next_step

    def _page_table(self, group: int, work: Sequence[Work], num_rows: int) -> Tensor:
        tables = [one.request.pages[group] for one in work]
        if self._groups[group].is_cross:  # whose plans take each token as a request
            tables = [pages for pages, one in zip(tables, work, strict=True) for _ in range(one.num_tokens)]
        # Few widths, since each needs a recording of its own.
        width = max(_LEAST_TABLE_WIDTH, 1 << (max(map(len, tables)) - 1).bit_length())
        table = self._page_tables[group](num_rows, width)
        for row, pages in zip(table.numpy(), tables, strict=False):
            row[: len(pages)] = pages
            row[len(pages) : len(pages) + 1] = -1  # so that a step beyond them raises
        return table
