"""Keeps apart the requests whose RoPE frequencies depend on their length. The core's `LengthRule` has the rule."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.v1.request import RequestStatus

from atom_core.hosting.patching import Patch
from atom_core.runtime.long_context import LengthRule, RopeRun, cache_salt

if TYPE_CHECKING:
    from atom_core.models.base.language_model import LanguageModel

_RULE = "atom_length_rule"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"


def note_rule(vllm_config: Any, core: "LanguageModel") -> None:
    """For the scheduler, which has no model."""
    if core.length_rule:
        vllm_config.additional_config[_RULE] = core.length_rule._asdict()


def rope_runs(core: "LanguageModel", req_states: Any, batch: Any) -> list[RopeRun]:
    """In a worker. A request whose RoPE length has changed has come back as a new one, with its answer to prefill."""
    if core.length_rule is None:
        return []
    rows = batch.idx_mapping_np
    prompt_lens = req_states.prompt_len.np[rows].tolist()
    prefill_lens = req_states.prefill_len.np[rows].tolist()
    lengths = map(core.length_rule.rope_length, prompt_lens, prefill_lens)
    return list(map(RopeRun, lengths, batch.num_scheduled_tokens.tolist()))


def _after_arrival(add_request: Callable[..., None], scheduler: Any, request: Any) -> None:
    """The request is a new one, or the next piece of a prompt that is streamed."""
    add_request(scheduler, request)
    if rule := _rule_of(scheduler):
        _follow_length(scheduler, rule, request.request_id)


def _after_step(update: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    outputs = update(scheduler, scheduler_output, model_runner_output)
    if rule := _rule_of(scheduler):
        for request_id in scheduler_output.num_scheduled_tokens:
            _follow_length(scheduler, rule, request_id)
    return outputs


def _rule_of(scheduler: Any) -> LengthRule | None:
    noted = scheduler.vllm_config.additional_config.get(_RULE)
    return LengthRule(**noted) if noted else None


def _follow_length(scheduler: Any, rule: LengthRule, request_id: str) -> None:
    """Salts the request's pages with its RoPE length. If that has changed, the request gives up those that it has."""
    request = scheduler.requests.get(request_id)
    if request is None or request.is_finished():
        return
    rope_length = rule.rope_length(request.num_prompt_tokens, request.num_tokens)
    if not hasattr(request, "atom_rope_length"):
        request.atom_own_salt = request.cache_salt
    elif rope_length == request.atom_rope_length:
        return
    elif request.status == RequestStatus.RUNNING:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic())
    elif request.num_computed_tokens:  # it waits with its pages for a prompt that is streamed
        scheduler._free_request_blocks(request)
        request.num_computed_tokens = 0
    request.atom_rope_length = rope_length
    request.cache_salt = cache_salt(rope_length, request.atom_own_salt)
    request.block_hashes.clear()
    request.update_block_hashes()


PATCHES: tuple[Patch, ...] = (
    Patch(f"{_SCHEDULER}.add_request", _after_arrival, "shares cached pages only between requests with one RoPE"),
    Patch(f"{_SCHEDULER}.update_from_output", _after_step, "computes a request again when its RoPE changes"),
)
