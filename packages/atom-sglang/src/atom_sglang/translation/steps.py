"""SGLang's steps on a CPU. The core's loop runs each decode, and chooses the token after each prompt.

Prompts themselves go through SGLang's model runner, as on a GPU, which has their images, logprobs and hidden states.
Only those with a recording run in the loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_schedule
from sglang.srt.utils.common import ceil_align

from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Outcome, Request, Work
from atom_core.decoding.sampler import SamplerOptions
from atom_core.hosting import releases
from atom_sglang import failures
from atom_sglang.translation import answers, grammars, requests
from atom_sglang.translation.attention import AtomBackend
from atom_sglang.translation.bursts import Bursts
from atom_sglang.translation.draft_loop import Follower
from atom_sglang.translation.model import AtomModel


class Steps:
    """Turns a `ScheduleBatch` into the loop's work, and its outcomes into a `GenerationBatchResult`."""

    def __init__(self, scheduler: Any) -> None:
        self._runner = scheduler.tp_worker.model_runner
        self._model: AtomModel = self._runner.model
        self._backend: AtomBackend = self._runner.attn_backend
        self._bursts = Bursts(scheduler, self._model.core.context.groups)
        speculator = self._model.speculator
        # With the user's drafter, SGLang's worker for speculation has the follower.
        self._follower = Follower(self._runner) if speculator and speculator.in_bursts else None
        self.start_loop(is_checking=releases.SGLANG.is_newer)

    def start_loop(self, is_checking: bool) -> None:
        """While a newer release is checked, a token's logprob is the model's own, before any rule."""
        options = SamplerOptions("tempered", processor=requests.run_processors)
        if is_checking:
            options = replace(options, logprobs_of="raw")
        elif envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
            options = replace(options, logprobs_of="untempered")
        self._loop = DecodeLoop(self._model.core, self._backend.cache_groups, options, self._model.speculator)

    def decode(self, batch: Any) -> Any:
        """A step in which every request has only its newest token to compute."""
        if self._loop.host_speculates:
            return self._verify(batch)
        for req in batch.reqs:
            if not hasattr(req, "atom_request"):  # a prefill server has computed its prompt
                requests.request_of(req, self._model.core.vocab_size).num_computed = req.seqlen - 1
        self._bursts.borrow(batch)
        self._place(batch)
        across_dp = self._tokens_across_dp(batch)

        def decode(reqs: Sequence[Any], may_burst: bool) -> list[Outcome]:
            outcomes = self._loop.step(list(map(self._work, reqs)), may_burst, across_dp)
            for req in reqs:
                # A fault that waits for the next step has already spoiled any recurrent state.
                req.skip_radix_cache_insert |= req.atom_request.fault is not None
            return outcomes

        last, num_early = self._bursts.run(batch, decode)
        output = LogitsProcessorOutput(None)
        failures.note_found(output, [one.fault for one in last])
        tokens = answers.report(output, batch.reqs, last)
        # SGLang counts these among the generated tokens, and reports no speculation for them.
        return GenerationBatchResult(logits_output=output, next_token_ids=tokens, num_correct_drafts=num_early)

    def extend(self, batch: Any, forward: Callable[..., Any]) -> Any:
        """A step that SGLang's runner computes in `forward`. It may hold generated tokens, as after a retraction."""
        if encoder := self._model.core.audio_encoder:
            return self._listen(batch, encoder.window.length)
        self._backend.prompt_lens = [len(req.origin_input_ids) for req in batch.reqs]
        if self._follower:
            return self._follower.extend(batch, partial(self._extend, batch, forward))
        return self._extend(batch, forward)

    def _listen(self, batch: Any, audio_slots: int) -> Any:
        """Whole prompts, each with its recording. A health check or a refused request has none, and needs no token."""
        reqs = [req for req in batch.reqs if req.multimodal_inputs]
        for req in reqs:
            requests.request_of(req, self._model.core.vocab_size, audio_slots).num_computed = 0
        self._place(batch)
        work = [self._work(req)._replace(num_tokens=req.atom_request.length) for req in reqs]
        by_req = dict(zip(reqs, self._loop.step(work), strict=True))
        outcomes = [by_req.get(req, Outcome()) for req in batch.reqs]
        output = LogitsProcessorOutput(None)
        failures.note_found(output, [outcome.fault for outcome in outcomes])
        tokens = answers.report(output, batch.reqs, [answers.new_tokens(outcome)[0] for outcome in outcomes])
        return GenerationBatchResult(logits_output=output, next_token_ids=tokens)

    def _extend(self, batch: Any, forward: Callable[..., Any]) -> Any:
        if batch.is_prefill_only:
            return forward()
        result = forward(is_verify=True)  # which leaves out SGLang's sampler
        result.next_token_ids = self._choose(batch, result.logits_output)
        return result

    def _choose(self, batch: Any, output: Any) -> torch.Tensor:
        """The tokens of a step that SGLang's runner has computed. Their logprobs and faults go into its `output`."""
        ends = zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True)
        rows = [row for row, (req, end) in enumerate(ends) if end == req.seqlen]
        chosen = self._loop.choose([self._work(batch.reqs[row]) for row in rows], output.next_token_logits[rows])
        outcomes = [Outcome() for _ in batch.reqs]
        for row, outcome in zip(rows, chosen, strict=True):
            outcomes[row] = outcome
        failures.note_found(output, [outcome.fault for outcome in outcomes])
        return answers.report(output, batch.reqs, [answers.new_tokens(outcome)[0] for outcome in outcomes])

    def _verify(self, batch: Any) -> Any:
        """With the user's drafter. SGLang then keeps slots ahead itself, and takes a padded row of tokens."""
        self._place(batch)
        wanting = [req for req in batch.reqs if not req.custom_logit_processor and grammars.can_roll_back(req.grammar)]
        drafts = dict(zip(wanting, self._loop.propose([req.atom_request for req in wanting]), strict=True))
        outcomes = self._loop.step([self._work(req, drafts.get(req, ())) for req in batch.reqs])

        new = list(map(answers.new_tokens, outcomes))
        counts = torch.tensor(list(map(len, new)))
        width = max(map(len, new))
        padded = [one for own in new for one in own + [answers.NO_ANSWER] * (width - len(own))]
        output = LogitsProcessorOutput(None)
        failures.note_found(output, [outcome.fault for outcome in outcomes])
        tokens = answers.report(output, [req for req in batch.reqs for _ in range(width)], padded)
        if output.next_token_logprobs is not None:
            output.next_token_logprobs = output.next_token_logprobs.view(-1, width)
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=tokens,
            accept_lens=counts,
            new_seq_lens=batch.seq_lens + counts,
            speculative_num_draft_tokens=width,
        )

    def _work(self, req: Any, drafts: Sequence[int] = ()) -> Work:
        """With the drafts that the request's length and its grammar allow."""
        vocab_size = self._model.core.vocab_size
        request = requests.request_of(req, vocab_size)
        drafts = drafts[: request.max_length - request.length - 1]
        grammar = grammars.grammar_of(req, vocab_size)
        if grammar is None:
            return Work(request, 1 + len(drafts), drafts)
        masks = grammars.masks_of(grammar, drafts)
        to_follow = grammar if grammars.can_follow(req.grammar) else None
        return Work(request, len(masks), drafts[: len(masks) - 1], masks, to_follow)

    def _place(self, batch: Any) -> None:
        """Between any two steps, SGLang may give a request other pages."""
        lengths = [req.kv.kv_allocated_len for req in batch.reqs]
        for req, pages in zip(batch.reqs, self._backend.pages(batch.req_pool_indices, lengths), strict=True):
            request: Request | None = getattr(req, "atom_request", None)
            if request is None:  # a health check of a model that takes audio
                continue
            request.pages = pages
            request.row = req.kv.req_pool_idx
            if req.lora_id:
                request.lora = self._runner.lora_manager.lora_of(req.lora_id)

    def _tokens_across_dp(self, batch: Any) -> list[int]:
        """Padded as on the ranks that go through SGLang's runner in this step."""
        tp_size = self._model.core.context.groups.tp.size
        return [ceil_align(count, tp_size) for count in batch.global_num_tokens or ()]


def attach(initialize: Callable[..., None], scheduler: Any) -> None:
    """Wraps the making of a scheduler's workers."""
    initialize(scheduler)
    if scheduler.model_config.is_generation:
        scheduler.tp_worker.atom_steps = Steps(scheduler)


def run(forward: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a worker's step."""
    steps: Steps = worker.atom_steps
    if batch.forward_mode.is_decode():
        return steps.decode(batch)
    return steps.extend(batch, partial(forward, worker, batch, *args, **kwargs))


def allow_delayer(initialize: Callable[..., None], delayer: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang's prefill delayer insists on the overlap scheduler, but only counts passes, which any scheduler makes."""
    with get_schedule().override(disable_overlap_schedule=False):
        initialize(delayer, *args, **kwargs)


def come_to_rest(process_result: Callable[..., None], scheduler: Any, batch: Any, result: Any) -> None:
    """SGLang reads its next calls before it sees that no request is left, and a quick client has made one by then.

    It would refuse to flush the cache, and admit requests as warily as after its last retraction.
    """
    process_result(scheduler, batch, result)
    if batch.reqs and all(req.finished() for req in batch.reqs):
        batch.filter_batch()
        scheduler.running_batch.batch_is_full = False
        if scheduler.running_batch.is_empty() and not (scheduler.waiting_queue or scheduler.chunked_req):
            scheduler.new_token_ratio_tracker.reset()
