"""Keeps apart the requests whose RoPE frequencies depend on their length. The core's `LengthRule` has the rule."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from atom_core.errors import UnsupportedError
from atom_core.hosting.patching import Patch
from atom_core.runtime.long_context import LengthRule, RopeRun, cache_salt

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"


def resolve_arguments(server_args: Any, rule: LengthRule | None) -> None:
    """In the front process: refuses what would keep a request on pages that no longer suit it."""
    if rule is None:
        return
    if resolving_view(server_args).enable_streaming_session:
        raise UnsupportedError(
            "ATOM cannot keep a streaming session's cache beyond the original context of dynamic RoPE or LongRoPE. "
            f"Leave out --enable-streaming-session, or use a --context-length of at most {rule.original}."
        )


def _salt(add_to_queue: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    """A request enters the queue when it arrives and after each retraction, and holds no pages then."""
    if rule := _rule_of(scheduler):
        if not hasattr(req, "atom_rope_length"):
            req.atom_own_key = req.extra_key
        req.atom_rope_length = _rope_length(rule, req)
        req.extra_key = cache_salt(req.atom_rope_length, req.atom_own_key)
    return add_to_queue(scheduler, req, *args, **kwargs)


def _retract_outgrown(next_batch: Callable[..., Any], scheduler: Any, running_batch: Any, last_batch: Any) -> Any:
    """The requests of a prefill are in `last_batch` until SGLang merges them into the running ones."""
    rule = _rule_of(scheduler)
    if rule and rule.recomputes:
        for batch in (running_batch, last_batch):
            if batch is not None and _retract(scheduler, rule, batch):
                running_batch.batch_is_full = False
    return next_batch(scheduler, running_batch, last_batch)


def _retract(scheduler: Any, rule: LengthRule, batch: Any) -> bool:
    """Sends the requests whose RoPE length has changed back to the queue. Returns whether there were any."""
    outgrown = [req for req in batch.reqs if not req.finished() and _rope_length(rule, req) != req.atom_rope_length]
    if not outgrown:
        return False
    for req in outgrown:
        if hasattr(batch, "release_req"):
            batch.release_req(batch.reqs.index(req), 0, offload_kv=False)
        else:
            scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
    batch.filter_batch(keep_indices=[index for index, req in enumerate(batch.reqs) if req not in outgrown])
    for req in outgrown:
        scheduler._add_request_to_queue(req, is_retracted=True)
    return True


def _name_lengths(
    init_new: Callable[..., Any], cls: type, batch: Any, model_runner: Any, *args: Any, **kwargs: Any
) -> Any:
    """A `ForwardBatch` knows a chunk, but not how long its prompt is."""
    if model_runner.model.core.length_rule:
        runs = zip(batch.reqs, batch.extend_lens, strict=True) if batch.forward_mode.is_extend() else ()
        model_runner.attn_backend.rope_runs = [RopeRun(req.atom_rope_length, count) for req, count in runs]
    return init_new(cls, batch, model_runner, *args, **kwargs)


def _rule_of(scheduler: Any) -> LengthRule | None:
    rule: LengthRule | None = scheduler.tp_worker.model_runner.model.core.length_rule
    return rule


def _rope_length(rule: LengthRule, req: Any) -> int:
    num_prompt_tokens = len(req.origin_input_ids)
    return rule.rope_length(num_prompt_tokens, num_prompt_tokens + len(req.output_ids))


PATCHES: tuple[Patch, ...] = (
    Patch(f"{_SCHEDULER}._add_request_to_queue", _salt, "shares cached pages only between requests with one RoPE"),
    Patch(f"{_SCHEDULER}.get_next_batch_to_run", _retract_outgrown, "computes a request again when its RoPE changes"),
    Patch(
        "sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new",
        _name_lengths,
        "gives each chunk the RoPE of its whole prompt",
    ),
)
