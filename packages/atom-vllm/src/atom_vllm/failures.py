"""Fails a request whose scores allow no answer, and no other request.

On a CPU the core finds the cause, and on a GPU these wrappers of vLLM's sampler do.
The cause travels with the runner's output to the scheduler, then as a stop reason to the front end, which raises it.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import fields
from http import HTTPStatus
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import PoolingOutput
from vllm.v1.engine import FinishReason

from atom_core.runtime.sampling import ALL_BANNED, OVERFLOW
from atom_vllm import compat
from atom_vllm.log import logger, shorten_paths
from atom_vllm.translation import checkpoint
from atom_vllm.translation.outputs import StepOutput

BAD_GRAMMAR = (
    "ATOM cannot follow this request's grammar, which does not compile or leads to a dead end. "
    "Correct or simplify the schema, pattern or grammar."
)
OWN_DOING = (ALL_BANNED, OVERFLOW, BAD_GRAMMAR)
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


def watch_sampler(sample: Callable[..., Any], sampler: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the sampler of a step without drafts, and keeps its tokens' scores to be judged later."""
    tokens, scores = sample(sampler, *args, **kwargs)
    if (pieces := _chosen_scores.get(None)) is not None:
        _keep(pieces, scores.gather(1, _in_range(tokens.view(-1, 1), scores)))
    return tokens, scores


def watch_verifier(
    verify: Callable[..., Any],
    sampler: Any,
    logits: Tensor,
    draft_logits: Any,
    draft_sampled: Tensor,
    pos: Tensor,
    cu_num_logits: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The same for a step with drafts, where `tokens` is [requests, max_drafts + 1].

    A request's tokens end before any later one that is unsound. That one counts only if the next step gets to it.
    """
    scores, tokens, counts = verify(sampler, logits, draft_logits, draft_sampled, pos, cu_num_logits, *args, **kwargs)
    if (pieces := _chosen_scores.get(None)) is None:
        return scores, tokens, counts
    rows = cu_num_logits[:-1, None] + torch.arange(tokens.shape[1], device=tokens.device)
    chosen = scores[rows.clamp(max=len(scores) - 1), _in_range(tokens, scores)]
    _keep(pieces, chosen[:, :1])
    num_sound = chosen.isfinite().cumprod(1).sum(1, dtype=counts.dtype)
    return scores, tokens, counts.minimum(num_sound.clamp(min=1))


def _in_range(tokens: Tensor, scores: Tensor) -> Tensor:
    """A GPU's sampler promises nothing for NaN."""
    return tokens.clamp(0, scores.shape[1] - 1)


def _keep(pieces: list[Tensor], chosen: Tensor) -> None:
    """The runner waits for its own copies, which it queues after this one."""
    pieces.append(chosen.to("cpu", non_blocking=True))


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
            causes[request_id] = {-inf: ALL_BANNED, inf: OVERFLOW}.get(score) or explain()
    for request_id, logprobs in _prompt_scores(output):
        if logprobs.isnan().any():
            causes[request_id] = explain()
    if not causes:
        return output
    return StepOutput(**{one.name: getattr(output, one.name) for one in fields(output)}, causes=causes)


def _prompt_scores(output: Any) -> list[tuple[str, Tensor]]:
    top = [(request_id, rows.logprobs) for request_id, rows in output.prompt_logprobs_dict.items() if rows is not None]
    return top + list(compat.listed_prompt_logprobs(output).items())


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
        if cause in OWN_DOING:
            state.queue.put(VLLMValidationError(cause))
        else:
            logger.error("Request %s failed: %s", state.request_id, cause)
            state.queue.put(GracefulHTTPError(shorten_paths(cause), HTTPStatus.INTERNAL_SERVER_ERROR))
    return processed


def raise_to_caller(run_engine: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the loops of `LLM`. It raises only once the other prompts are answered."""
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
    failed = (sample for sample in output.outputs if sample.finish_reason == "error")
    return next((sample.stop_reason or "vLLM has logged the cause." for sample in failed), None)
