"""Fails a request whose scores allow no answer, and no other request. It runs on a GPU as it does on a CPU.

The cause travels with the runner's output to the scheduler, then as a stop reason to the front end, which raises it.
"""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from http import HTTPStatus
from math import inf, isfinite
from typing import Any

from torch import Tensor
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import PoolingOutput, RequestOutput, ScoringOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from atom_core.hosting.sampling import ALL_BANNED
from atom_vllm import compat
from atom_vllm.log import logger, shorten_paths
from atom_vllm.translation import checkpoint, lora_digests

OVERFLOWED = (
    "ATOM cannot choose a token, because this request makes a score infinite. "
    "Use a smaller logit_bias, or a repetition_penalty nearer to 1."
)
BAD_GRAMMAR = (
    "ATOM cannot follow this request's grammar, which does not compile or leads to a dead end. "
    "Correct or simplify the schema, pattern or grammar."
)
_OWN_DOING = (ALL_BANNED, OVERFLOWED, BAD_GRAMMAR)
NOT_FINITE_OUTPUT = (
    "ATOM computed an embedding or a score that is not finite. Either an activation overflowed float16, which "
    "--dtype bfloat16 avoids, or a weight is NaN or its file has changed, which `atom verify` finds. "
    "If the request's LoRA adapter could not be loaded, the log says why."
)

# The score of each request's first new token in the step that is being sampled, in one or more pieces.
_chosen_scores: ContextVar[list[Tensor]] = ContextVar("chosen_scores")


class FailedRequestsError(RuntimeError):
    """Some prompts of a call to `LLM` got no answer. `outputs` has the output of every prompt, in order."""

    def __init__(self, message: str, outputs: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = outputs


@dataclass
class _OutputWithFailures(ModelRunnerOutput):
    causes: dict[str, str] = field(default_factory=dict)


def note_choice(scores: Tensor, tokens: Tensor) -> None:
    """Keep the scores that `tokens` [requests] have in `scores` [requests, vocabulary], to be judged later."""
    if (pieces := _chosen_scores.get(None)) is not None:
        in_range = tokens.view(-1, 1).clamp(0, scores.shape[1] - 1)  # a GPU's sampler promises nothing for NaN
        # The runner waits for its own copies, which it queues after this one.
        pieces.append(scores.gather(1, in_range).to("cpu", non_blocking=True))


def watch_sampler(sample: Callable[..., Any], sampler: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the sampler of a step without drafts."""
    tokens, scores = sample(sampler, *args, **kwargs)
    note_choice(scores, tokens)
    return tokens, scores


def watch_step(sample_tokens: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the runner's sampling, and leaves the chosen scores on its pending output."""
    if not checkpoint.is_served(runner.vllm_config):
        return sample_tokens(runner, *args, **kwargs)
    pieces: list[Tensor] = []
    token = _chosen_scores.set(pieces)
    try:
        pending = sample_tokens(runner, *args, **kwargs)
    finally:
        _chosen_scores.reset(token)
    if pending is not None and runner.is_last_pp_rank:
        pending.atom_scores = pieces
        pending.atom_core = runner.get_model().core
        pending.atom_lost_loras = dict(runner.lora_state.failures) if runner.lora_config else {}
    return pending


def find_causes(get_output: Callable[..., Any], pending: Any) -> Any:
    """Wraps the wait for a step's output, and adds the cause of each request that must fail."""
    output = get_output(pending)
    if not hasattr(pending, "atom_scores"):
        return output
    explain = pending.atom_core.explain_non_finite
    causes = {}
    scores = [score for piece in pending.atom_scores for (score,) in piece.tolist()]
    for request_id, tokens, score in zip(output.req_ids, output.sampled_token_ids, scores, strict=True):
        # The model makes a row all NaN if any of it is not finite, so an infinity is the request's own doing.
        if tokens and not isfinite(score):
            causes[request_id] = {-inf: ALL_BANNED, inf: OVERFLOWED}.get(score) or explain()
    for request_id, logprobs in _prompt_scores(output):
        if logprobs.isnan().any():
            causes[request_id] = explain()
    causes |= pending.atom_lost_loras
    if not causes:
        return output
    return _OutputWithFailures(**{one.name: getattr(output, one.name) for one in fields(output)}, causes=causes)


def _prompt_scores(output: Any) -> list[tuple[str, Tensor]]:
    top = [(request_id, rows.logprobs) for request_id, rows in output.prompt_logprobs_dict.items() if rows is not None]
    return top + list(compat.listed_prompt_logprobs(output).items())


def end_requests(update: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    """Wraps the scheduler's update. It then passes over the failed requests, as over any that was aborted in flight."""
    if not checkpoint.is_served(scheduler.vllm_config):
        return update(scheduler, scheduler_output, model_runner_output)
    causes = model_runner_output.causes if isinstance(model_runner_output, _OutputWithFailures) else {}
    spoiled = [request_id for request_id, cause in causes.items() if cause not in _OWN_DOING]
    pooled = zip(model_runner_output.req_ids, model_runner_output.pooler_output or (), strict=False)
    spoiled += [request_id for request_id, result in pooled if result is not None and not result.isfinite().all()]
    if spoiled and scheduler.lora_config:
        # Any other NaN would come again from the same tokens, but that of a lost LoRA adapter would not.
        _forget_pages(scheduler, scheduler_output, lora_digests.noted_digests(scheduler_output).keys() & spoiled)
    failed = scheduler.finish_requests(list(causes), RequestStatus.FINISHED_ERROR) if causes else ()
    by_client = update(scheduler, scheduler_output, model_runner_output)
    for outputs in by_client.values():
        for output in outputs.outputs:
            # Connectors are refused, which leaves the scheduler only grammars to fail a request for.
            if output.finish_reason == FinishReason.ERROR:
                output.stop_reason = BAD_GRAMMAR
    for request in failed:
        last_word = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=causes[request.request_id],
            events=request.take_events(),
            trace_headers=request.trace_headers,
        )
        compat.append_output(by_client.setdefault(request.client_index, EngineCoreOutputs()), last_word)
    return by_client


def _forget_pages(scheduler: Any, scheduler_output: Any, request_ids: Collection[str]) -> None:
    """vLLM offers a page to other requests as soon as it is scheduled, and these requests' pages may hold NaN."""
    cache = scheduler.kv_cache_manager
    # A request that was aborted during its step has already given its pages back.
    tables = [new.block_ids for new in scheduler_output.scheduled_new_reqs if new.req_id in request_ids]
    tables += [cache.get_block_ids(request_id) for request_id in request_ids if request_id in scheduler.requests]
    cache.evict_blocks({page for table in tables for group in table for page in group})


def raise_to_clients(
    process: Callable[..., Any], processor: Any, engine_core_outputs: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    """Wraps the front end's output processing. vLLM would tell a client only "Internal server error"."""
    failed = [
        (processor.request_states.get(output.request_id), output.stop_reason)
        for output in engine_core_outputs
        if output.finish_reason == FinishReason.ERROR and isinstance(output.stop_reason, str)
    ]
    for output in engine_core_outputs:
        state = processor.request_states.get(output.request_id)
        if state and state.queue and output.pooling_output is not None and not output.pooling_output.isfinite().all():
            # In the queue before the answer, it is what the client gets.
            state.queue.put(GracefulHTTPError(NOT_FINITE_OUTPUT, HTTPStatus.INTERNAL_SERVER_ERROR))
    processed = process(processor, engine_core_outputs, *args, **kwargs)
    for state, cause in failed:
        if state is None or state.queue is None:
            continue
        # Nobody is left to read the other samples of the same request.
        whole_request = state.parent_req or state
        processed.reqs_to_abort.extend(processor.abort_requests([whole_request.request_id], internal=True))
        if cause in _OWN_DOING:
            state.queue.put(VLLMValidationError(cause))
        else:
            logger.error("Request %s failed: %s", state.request_id, cause)
            state.queue.put(GracefulHTTPError(shorten_paths(cause), HTTPStatus.INTERNAL_SERVER_ERROR))
    return processed


def raise_to_caller(run_engine: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `LLM`'s loop for text, and its calls that pool. It raises only once the other prompts are answered."""
    outputs = run_engine(llm, *args, **kwargs)
    if not checkpoint.is_served(llm.llm_engine.vllm_config):
        return outputs
    causes = {index: cause for index, output in enumerate(outputs) if (cause := _cause_of_failure(output))}
    if causes:
        first = min(causes)
        raise FailedRequestsError(
            f"{len(causes)} of {len(outputs)} prompts failed, the first at index {first}. {causes[first]} "
            "The other answers are in this error's `outputs`.",
            outputs,
        )
    return outputs


def _cause_of_failure(output: Any) -> str | None:
    if isinstance(output.outputs, PoolingOutput):
        return None if output.outputs.data.isfinite().all() else NOT_FINITE_OUTPUT
    if isinstance(output.outputs, ScoringOutput):
        return None if isfinite(output.outputs.score) else NOT_FINITE_OUTPUT
    if not isinstance(output, RequestOutput):  # an IO processor plugin has made a result of its own
        return None
    failed = (sample for sample in output.outputs if sample.finish_reason == "error")
    return next((sample.stop_reason or "vLLM has logged the cause." for sample in failed), None)
