"""Translates between vLLM's model runner on a GPU and the core's draft loop."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from atom_core.runtime.step import Step
from atom_core.speculation.records import NO_TOKEN, Requests, Verified
from atom_core.speculation.speculator import Speculator
from atom_vllm.translation.attention import PlanBuilder


class Proposer(BaseSpeculator):
    """What vLLM's runner calls after each step, for the next step's drafts."""

    supports_mm_inputs = False
    draft_logits = None

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self._group = 0
        """vLLM's number for the group of caches whose pages the drafter uses."""

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """vLLM calls this once its caches are laid out. The drafter's passes are not captured."""
        layout = self.runner.kv_cache_config
        followed = self._speculator.followed
        self._group = next(index for index, group in enumerate(layout.kv_cache_groups) if followed in group.layer_names)
        self._speculator.allocate(layout.num_blocks, self._builder.page_size)

    def capture(self) -> None:
        """Only the step that verifies is."""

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
        **also_unused: Any,
    ) -> Tensor:
        """[num_requests, max_drafts], padded with -1."""
        speculator = self._speculator
        if attn_metadata is None:  # vLLM is measuring a GPU's memory, before any cache exists
            return torch.full((input_batch.num_reqs, speculator.max_drafts), NO_TOKEN, device=num_sampled.device)
        speculator.commit(self._verified(input_batch, attn_metadata, last_hidden_states, num_sampled, num_rejected))
        # For all, since which requests are still in their prompts is known only on the device.
        return speculator.propose(self._requests(input_batch, num_rejected))

    @property
    def _speculator(self) -> Speculator:
        speculator: Speculator = self.runner.model.speculator
        return speculator

    @property
    def _builder(self) -> PlanBuilder:
        builder: PlanBuilder = self.runner.model.caches[self._speculator.followed].builder
        return builder

    def _verified(self, batch: Any, plans: Any, hidden: Tensor, num_sampled: Tensor, num_rejected: Tensor) -> Verified:
        """Not from the step that the model was given, which the replay of a graph never makes."""
        states = self.runner.req_states
        rows = batch.idx_mapping[: batch.num_reqs].long()
        axes = self.runner.model_state.rope_state
        positions = batch.positions[: len(hidden)] if axes is None else axes.get_positions(len(hidden))
        step = Step(batch.input_ids[: len(hidden)], positions, plans)
        next_in_prompt = states.next_prefill_tokens.view(-1, states.max_num_reqs)[0, rows]
        next_tokens = torch.where(num_sampled > 0, states.last_sampled_tokens[rows, 0], next_in_prompt)
        return Verified(step, self._builder.batch, hidden, rows, num_rejected, next_tokens)

    def _requests(self, batch: Any, num_rejected: Tensor) -> Requests:
        runner = self.runner
        rows = batch.idx_mapping[: batch.num_reqs].long()
        paged = self._builder.batch
        lengths = paged.context_lens[: batch.num_reqs] - num_rejected
        num_pages = runner.block_tables.num_blocks.gpu[self._group, rows]
        capacities = (num_pages * self._builder.page_size).clamp(1, runner.max_model_len)
        return Requests(rows, lengths, capacities, paged.page_table[: batch.num_reqs], histories=list)
