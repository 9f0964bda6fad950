"""Lets the core's drafter follow each prompt, and SGLang's worker for speculation, which does so."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from torch import Tensor

from atom_core.runtime.step import Step
from atom_core.speculation.records import NO_TOKEN, Verified
from atom_core.speculation.speculator import Speculator
from atom_sglang.translation.attention import AtomBackend
from atom_sglang.translation.model import AtomModel


class _NothingCarried:
    """SGLang keeps a worker's state with each batch. The core keeps its own, by row."""

    def filter_batch(self, *args: Any, **kwargs: Any) -> None:
        """As requests leave."""

    def merge_batch(self, other: Any) -> None:
        """As they join."""


class Follower:
    """Gives the model's speculator its caches, and the steps that SGLang's runner computes."""

    def __init__(self, model_runner: Any) -> None:
        """The runner must have its attention back end by now."""
        self._model: AtomModel = model_runner.model
        self._backend: AtomBackend = model_runner.attn_backend
        assert self._model.speculator
        self._speculator: Speculator = self._model.speculator
        self._speculator.allocate(self._backend.num_pages(self._speculator.followed), model_runner.page_size)

    def extend(self, batch: Any, forward: Callable[[], Any]) -> Any:
        """The result of `forward`, which computes a step of prompts."""
        self._speculator.begin_step()
        result = forward()
        step, hidden = self._model.latest
        # A prompt that goes on in another chunk has its next token already.
        ends = zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True)
        known = step.token_ids.new_tensor([_token_at(request, end) for request, end in ends])
        next_tokens = known.where(known != NO_TOKEN, result.next_token_ids)
        self.commit(batch, step, hidden, torch.zeros_like(next_tokens), next_tokens)
        return result

    def commit(self, batch: Any, step: Step, hidden: Tensor, num_rejected: Tensor, next_tokens: Tensor) -> None:
        paged = self._backend.latest_batch(self._speculator.followed)
        rows = batch.req_pool_indices.long()
        self._speculator.commit(Verified(step, paged, hidden, rows, num_rejected, next_tokens))


class DraftWorker(BaseSpecWorker):
    """Takes the place of the target's worker in every step."""

    def __init__(self, target_worker: Any, **unused: Any) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None
        self.model_runner = target_worker.model_runner
        self._model: AtomModel = self.model_runner.model
        assert self._model.speculator
        self._speculator: Speculator = self._model.speculator

    def init_attention_backends(self) -> None:
        """The target's has been made by now."""
        self._backend: AtomBackend = self.model_runner.attn_backend
        self._follower = Follower(self.model_runner)

    def forward_batch_generation(self, batch: Any, **unused: Any) -> Any:
        result = self._decode(batch) if batch.forward_mode.is_decode() else self._extend(batch)
        result.next_draft_input = _NothingCarried()
        return result

    def _extend(self, batch: Any) -> Any:
        result = self._follower.extend(batch, lambda: self.target_worker.forward_batch_generation(batch))
        result.new_seq_lens = batch.seq_lens
        return result

    def _decode(self, batch: Any) -> Any:
        """On a CPU the target's worker is the decode loop, which drafts and verifies."""
        return self.target_worker.forward_batch_generation(batch)


def _token_at(request: Any, position: int) -> int:
    """A request that was retracted reads its own output again, after its prompt."""
    prompt = request.origin_input_ids
    if position < len(prompt):
        return int(prompt[position])
    outputs = request.output_ids[position - len(prompt) :]
    return int(outputs[0]) if outputs else NO_TOKEN
