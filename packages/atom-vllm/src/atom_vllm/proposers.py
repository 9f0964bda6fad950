"""Where draft tokens come from: a request's own history, or the model's MTP head."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from atom_core.runtime.step import PagedBatch, Step
from atom_vllm.model import AtomModel


class Drafts:
    """Hands drafts to the scheduler. vLLM's own handler would schedule the full count, even where there are none."""

    def __init__(self) -> None:
        self._latest: Any = None

    def set_draft_tokens(self, input_batch: Any, draft_tokens: Tensor) -> None:
        drafts = [[token for token in row if token >= 0] for row in draft_tokens.tolist()]
        self._latest = DraftTokenIds(input_batch.req_ids, drafts)

    def get_draft_tokens(self) -> Any:
        latest, self._latest = self._latest, None
        return latest

    def begin_step(self, scheduler_output: Any) -> None:
        """Drafts are taken after every step, so none is ever stale."""

    def discard(self, req_id: str) -> None:
        """The scheduler ignores a finished request's."""


class Proposer(BaseSpeculator):
    supports_mm_inputs, draft_logits = False, None

    def __init__(self, runner: Any) -> None:
        self.runner, self.count = runner, runner.num_speculative_steps

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Nothing is captured."""

    def capture(self) -> None:
        """Nothing is captured."""

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        num_rejected: Tensor,
        *unused: Any,
        dummy_run: bool = False,
        **also_unused: Any,
    ) -> Tensor:
        """[requests, count], padded with -1."""
        model: AtomModel = self.runner.model
        model.core.commit_accepted(attn_metadata, num_rejected)
        drafts = np.full((input_batch.num_reqs, self.count), -1)
        generating = np.flatnonzero(num_sampled.numpy() * (not dummy_run))
        self.fill(drafts, generating, input_batch, last_hidden_states, num_rejected.numpy())
        return torch.from_numpy(drafts)

    @abstractmethod
    def fill(
        self, drafts: NDArray[Any], generating: NDArray[Any], batch: Any, hidden: Tensor, rejected: NDArray[Any]
    ) -> None: ...


class NgramProposer(Proposer):
    def fill(
        self, drafts: NDArray[Any], generating: NDArray[Any], batch: Any, hidden: Tensor, rejected: NDArray[Any]
    ) -> None:
        config, states = self.runner.speculative_config, self.runner.req_states
        histories, lengths = states.all_token_ids.gpu.numpy(), states.total_len.gpu.numpy()
        for request, row in zip(generating, batch.idx_mapping_np[generating], strict=True):
            found = continuation(histories[row, : lengths[row]], config.prompt_lookup_min, config.prompt_lookup_max)
            if len(found):
                drafts[request] = np.resize(found[: self.count], self.count)  # a short one repeats itself


def continuation(history: NDArray[Any], shortest: int, longest: int) -> NDArray[Any]:
    """What followed the latest earlier copy of the longest ending that has one."""
    ends, found = np.arange(len(history) - 1), history[:0]
    for back in range(min(longest, len(history))):
        ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if not len(ends):
            break
        if back + 1 >= shortest:
            found = history[ends[-1] + 1 :]
    return found


class HeadProposer(Proposer):
    def fill(
        self, drafts: NDArray[Any], generating: NDArray[Any], batch: Any, hidden: Tensor, rejected: NDArray[Any]
    ) -> None:
        model: AtomModel = self.runner.model
        core, step, states = model.core, model.step, self.runner.req_states
        rows, ends = batch.idx_mapping_np, batch.query_start_loc_np[1 : batch.num_reqs + 1]
        lasts = (ends - 1 - rejected)[generating]

        # The head reads the whole step, one token on, so that its cache keeps up with the model's.
        following = np.roll(batch.input_ids.numpy()[: len(hidden)], -1).clip(min=0)
        following[ends - 1] = states.next_prefill_tokens.numpy().reshape(-1, states.max_num_reqs)[0, rows].clip(min=0)
        following[lasts] = states.last_sampled_tokens.numpy()[rows[generating], 0]
        hidden = core(replace(step, token_ids=torch.from_numpy(following), embeddings=None, prior_hidden=core.hidden_for_draft(hidden)))

        positions, lengths = step.positions[..., lasts], (batch.seq_lens.numpy()[: len(rows)] - rejected)[generating]
        room = self._room(rows[generating])
        for done in range(self.count):
            if len(generating):
                drafts[generating, done] = core.logits(hidden[lasts]).numpy().argmax(1)
            going = lengths + done < room
            # Under DP every rank takes every pass, even with no tokens.
            if done + 1 == self.count or not (going.any() or core.context.groups.dp.size > 1):
                break
            prior, positions = core.hidden_for_draft(hidden)[lasts[going]], positions[..., going] + 1
            generating, lengths, room, lasts = generating[going], lengths[going], room[going], np.arange(going.sum())
            self._plan(generating, lengths + done + 1)
            hidden = core(Step(torch.from_numpy(drafts[generating, done]), positions, step.plans, prior_hidden=prior))

    @property
    def _builder(self) -> Any:
        (name,) = self.runner.model.core.draft_caches
        return self.runner.model.caches[name].builder

    def _room(self, rows: NDArray[Any]) -> NDArray[Any]:
        """How many tokens each request has pages for."""
        pages: NDArray[Any] = self.runner.block_tables.num_blocks.np[self._group, rows]
        tokens: NDArray[Any] = pages * self._builder.page_size
        return tokens.clip(max=self.runner.max_model_len)

    @property
    def _group(self) -> int:
        groups, (name,) = self.runner.kv_cache_config.kv_cache_groups, self.runner.model.core.draft_caches
        return next(i for i, group in enumerate(groups) if name in group.layer_names)

    def _plan(self, requests: NDArray[Any], lengths: NDArray[Any]) -> None:
        builder, each = self._builder, np.arange(len(requests))
        table = builder.batch.page_table.numpy()[requests]
        page, offset = np.divmod(lengths - 1, builder.page_size)
        slots = table[each, page].astype(np.int64) * builder.page_size + offset
        builder.plan.update(PagedBatch(*map(torch.from_numpy, (np.arange(len(each) + 1), lengths, table, slots))))
