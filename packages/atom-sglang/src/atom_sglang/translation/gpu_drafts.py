"""A decode with drafts on a GPU, where SGLang's own sampler chooses the tokens."""

from typing import Any

import numpy as np
import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from atom_core.runtime.step import Step
from atom_core.speculation.records import NO_TOKEN, Requests
from atom_sglang.translation import gpu_acceptance
from atom_sglang.translation.draft_loop import DraftWorker


class GpuDraftWorker(DraftWorker):
    """Translates a batch for the core's draft loop, and the result back."""

    def _decode(self, batch: Any) -> Any:
        drafts = self._propose(batch)
        self._speculator.begin_step()
        lengths = batch.seq_lens
        forward_batch = self._as_plain_decode(batch)
        step, counts = self._with_drafts(forward_batch, drafts)
        hidden = self._model.core(step)

        verdict = gpu_acceptance.choose(self.model_runner, batch.reqs, forward_batch, hidden, drafts)
        newest = verdict.tokens.gather(1, verdict.num_new[:, None] - 1)[:, 0]
        self._follower.commit(batch, step, hidden, counts - verdict.num_new, newest)
        return GenerationBatchResult(
            logits_output=verdict.logits_output,
            next_token_ids=verdict.tokens.flatten(),
            accept_lens=verdict.num_new,
            new_seq_lens=lengths + verdict.num_new,
            speculative_num_draft_tokens=verdict.tokens.shape[1],
            can_run_cuda_graph=False,
        )

    def _propose(self, batch: Any) -> Tensor:
        """[requests, max_drafts]. None goes past the last token that its request may get."""
        speculator = self._speculator
        wanting = [index for index, request in enumerate(batch.reqs) if gpu_acceptance.may_have_drafts(request)]
        rows = batch.req_pool_indices[wanting].long()
        lengths = batch.seq_lens[wanting]
        room = speculator.max_drafts + 1
        page_table = self._backend.page_table(speculator.followed, rows, int(batch.seq_lens_cpu.max()) + room)

        def histories() -> list[Any]:
            return [_history(batch.reqs[index]) for index in wanting]

        drafts: Tensor = rows.new_full((len(batch.reqs), speculator.max_drafts), NO_TOKEN)
        requests = Requests(rows, lengths, lengths + room, page_table, histories)
        drafts[wanting] = speculator.propose(requests, other_tokens=len(batch.reqs) - len(wanting))
        left = rows.new_tensor([one.sampling_params.max_new_tokens - len(one.output_ids) for one in batch.reqs])
        depths = torch.arange(1, room, device=rows.device)
        return drafts.where(depths < left[:, None], NO_TOKEN)

    def _as_plain_decode(self, batch: Any) -> Any:
        """The step of each request's newest token alone. The scheduler puts the batch's fields back afterwards."""
        lengths = batch.seq_lens
        batch.input_ids = lengths.new_tensor([request.output_ids[-1] for request in batch.reqs], dtype=torch.int64)
        batch.out_cache_loc = batch.req_to_token_pool.req_to_token[batch.req_pool_indices, lengths].long()
        batch.seq_lens = lengths + 1
        batch.seq_lens_cpu = batch.seq_lens_cpu + 1
        batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        batch.spec_info = None
        return ForwardBatch.init_new(batch, self.model_runner, return_hidden_states_before_norm=False)

    def _with_drafts(self, forward_batch: Any, drafts: Tensor) -> tuple[Step, Tensor]:
        """Plans the step in which each request's drafts follow its newest token. Also returns their tokens' counts."""
        tokens = torch.column_stack([forward_batch.input_ids, drafts])
        is_real = tokens != NO_TOKEN
        counts = is_real.sum(1)
        depths = torch.arange(tokens.shape[1], device=tokens.device)
        self._backend.plan_with_drafts(forward_batch, is_real)
        positions = (self._model.positions_of(forward_batch)[..., None] + depths)[..., is_real]
        return Step(tokens[is_real], positions, self._backend.plans), counts


def _history(request: Any) -> Any:
    return np.concatenate([request.origin_input_ids, request.output_ids]).astype(np.int64)
