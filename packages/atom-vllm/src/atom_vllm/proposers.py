"""Where draft tokens come from: a request's own history, or the model's MTP head."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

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
        latest = self._latest
        self._latest = None
        return latest

    def begin_step(self, scheduler_output: Any) -> None:
        """Drafts are taken after every step, so none is ever stale."""

    def discard(self, req_id: str) -> None:
        """The scheduler ignores a finished request's."""


class Verified(NamedTuple):
    """A step whose tokens have been sampled, and whose drafts have been judged."""

    batch: Any
    """vLLM's InputBatch."""
    hidden: Tensor
    """[num_tokens, hidden_size]"""
    generating: NDArray[Any]
    """The indices of the requests that got a token, and so want drafts."""
    num_rejected: NDArray[Any]
    """[num_requests]"""


class Proposer(BaseSpeculator):
    """What vLLM's runner calls after each step, for the next step's drafts."""

    supports_mm_inputs = False
    draft_logits = None

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.num_drafts = runner.num_speculative_steps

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
        """[num_requests, num_drafts], padded with -1."""
        model: AtomModel = self.runner.model
        model.core.commit_accepted(attn_metadata, num_rejected)
        drafts = np.full((input_batch.num_reqs, self.num_drafts), -1)
        generating = np.flatnonzero(num_sampled.numpy() * (not dummy_run))
        self.fill(drafts, Verified(input_batch, last_hidden_states, generating, num_rejected.numpy()))
        return torch.from_numpy(drafts)

    @abstractmethod
    def fill(self, drafts: NDArray[Any], verified: Verified) -> None:
        """Write the generating requests' rows of `drafts`."""


class NgramProposer(Proposer):
    """Prompt lookup: it guesses that a request goes on as it did after the same few tokens before."""

    def fill(self, drafts: NDArray[Any], verified: Verified) -> None:
        config = self.runner.speculative_config
        histories = self.runner.req_states.all_token_ids.gpu.numpy()
        lengths = self.runner.req_states.total_len.gpu.numpy()
        for request in verified.generating:
            row = verified.batch.idx_mapping_np[request]
            found = continuation(histories[row, : lengths[row]], config.prompt_lookup_min, config.prompt_lookup_max)
            if len(found):
                drafts[request] = np.resize(found[: self.num_drafts], self.num_drafts)  # a short one repeats itself


def continuation(history: NDArray[Any], shortest: int, longest: int) -> NDArray[Any]:
    """What followed the latest earlier copy of the longest ending that has one."""
    ends = np.arange(len(history) - 1)
    found = history[:0]
    for back in range(min(longest, len(history))):
        ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if not len(ends):
            break
        if back + 1 >= shortest:
            found = history[ends[-1] + 1 :]
    return found


class HeadProposer(Proposer):
    """Drafts greedily with the model's MTP head, in one pass for each draft."""

    def fill(self, drafts: NDArray[Any], verified: Verified) -> None:
        core = self.runner.model.core
        step: Step = self.runner.model.step
        batch = verified.batch
        requests = verified.generating
        query_ends = batch.query_start_loc_np[1 : batch.num_reqs + 1]
        last_tokens = (query_ends - 1 - verified.num_rejected)[requests]

        # The head reads the whole step, one token on, so that its cache keeps up with the model's.
        next_ids = self._next_ids(verified, query_ends, last_tokens)
        prior = core.hidden_for_draft(verified.hidden)
        hidden = core(replace(step, token_ids=next_ids, embeddings=None, prior_hidden=prior))

        positions = step.positions[..., last_tokens]
        lengths = (batch.seq_lens.numpy()[: len(batch.idx_mapping_np)] - verified.num_rejected)[requests]
        capacities = self._capacities(batch.idx_mapping_np[requests])
        for index in range(self.num_drafts):
            if len(requests):
                drafts[requests, index] = core.logits(hidden[last_tokens]).numpy().argmax(1)
            has_room = lengths + index < capacities
            # Under DP every rank takes every pass, even with no tokens.
            if index + 1 == self.num_drafts or not (has_room.any() or core.context.groups.dp.size > 1):
                break
            prior = core.hidden_for_draft(hidden)[last_tokens[has_room]]
            positions = positions[..., has_room] + 1
            requests = requests[has_room]
            lengths = lengths[has_room]
            capacities = capacities[has_room]
            last_tokens = np.arange(len(requests))  # each later pass has one token for each request
            self._plan(requests, lengths + index + 1)
            hidden = core(Step(torch.from_numpy(drafts[requests, index]), positions, step.plans, prior_hidden=prior))

    def _next_ids(self, verified: Verified, query_ends: NDArray[Any], last_tokens: NDArray[Any]) -> Tensor:
        """For each token of the step, the one after it: from the step, the rest of the prompt, or the sampler."""
        states = self.runner.req_states
        rows = verified.batch.idx_mapping_np
        next_ids = np.roll(verified.batch.input_ids.numpy()[: len(verified.hidden)], -1).clip(min=0)
        next_in_prompt = states.next_prefill_tokens.numpy().reshape(-1, states.max_num_reqs)[0]
        next_ids[query_ends - 1] = next_in_prompt[rows].clip(min=0)
        next_ids[last_tokens] = states.last_sampled_tokens.numpy()[rows[verified.generating], 0]
        return torch.from_numpy(next_ids)

    @property
    def _builder(self) -> Any:
        (name,) = self.runner.model.core.draft_caches
        return self.runner.model.caches[name].builder

    def _capacities(self, rows: NDArray[Any]) -> NDArray[Any]:
        """How many tokens each request has pages for."""
        pages: NDArray[Any] = self.runner.block_tables.num_blocks.np[self._group, rows]
        tokens: NDArray[Any] = pages * self._builder.page_size
        return tokens.clip(max=self.runner.max_model_len)

    @property
    def _group(self) -> int:
        groups = self.runner.kv_cache_config.kv_cache_groups
        (name,) = self.runner.model.core.draft_caches
        return next(i for i, group in enumerate(groups) if name in group.layer_names)

    def _plan(self, requests: NDArray[Any], lengths: NDArray[Any]) -> None:
        """Plans a pass of the head with one token, the last of `lengths`, for each of `requests`."""
        builder = self._builder
        page_table = builder.batch.page_table.numpy()[requests]
        page, offset = np.divmod(lengths - 1, builder.page_size)
        slots = page_table[np.arange(len(requests)), page].astype(np.int64) * builder.page_size + offset
        query_starts = np.arange(len(requests) + 1)
        builder.plan.update(PagedBatch(*map(torch.from_numpy, (query_starts, lengths, page_table, slots))))
