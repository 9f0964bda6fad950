"""Shortens steps while a stream shares them with a prompt, unless the user has set their size."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from vllm.sampling_params import RequestOutputKind

from atom_core.hosting.pacing import Pacer

_PACED = "atom_paced"


def note_arguments(arguments: Any) -> None:
    """Before vLLM fills in its own default, after which nothing tells that from the user's choice."""
    sizes = (
        arguments.max_num_batched_tokens,
        arguments.max_num_scheduled_tokens,
        arguments.long_prefill_token_threshold,
    )
    if not any(sizes):
        arguments.additional_config = arguments.additional_config | {_PACED: True}


def attach(initialize: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the scheduler's constructor."""
    initialize(scheduler, *args, **kwargs)
    config = scheduler.scheduler_config
    can_cut_anywhere = config.enable_chunked_prefill and not config.disable_chunked_mm_input
    is_wanted = scheduler.vllm_config.additional_config.get(_PACED) and can_cut_anywhere
    has_streams = scheduler.vllm_config.model_config.runner_type == "generate"
    scheduler.atom_pacer = Pacer() if is_wanted and has_streams else None


def schedule(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the choice of a step's tokens."""
    if getattr(scheduler, "atom_pacer", None) is None:
        return original(scheduler, *args, **kwargs)
    decoding = [request for request in scheduler.running if request.num_computed_tokens >= request.num_prompt_tokens]
    decode_tokens = len(decoding) * (1 + scheduler.num_spec_tokens)
    most = scheduler.max_num_scheduled_tokens
    if _has_a_stream_to_hold_up(scheduler):
        # To cache a recurrent state, vLLM ends chunks only between blocks.
        unit = scheduler.cache_config.block_size if scheduler.need_mamba_block_aligned_split else 1
        paced = decode_tokens + scheduler.atom_pacer.prompt_tokens(
            len(decoding), multiple_of=unit, beside=decode_tokens
        )
        scheduler.max_num_scheduled_tokens = min(most, paced)
    try:
        output = original(scheduler, *args, **kwargs)
    finally:
        scheduler.max_num_scheduled_tokens = most
    output.atom_prompt_tokens = output.total_num_scheduled_tokens - decode_tokens
    output.atom_start = time.perf_counter()
    return output


def time_step(update: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    """Wraps the scheduler's update, which ends a step."""
    if hasattr(scheduler_output, "atom_start"):
        seconds = time.perf_counter() - scheduler_output.atom_start
        scheduler.atom_pacer.observe(scheduler_output.atom_prompt_tokens, seconds)
    return update(scheduler, scheduler_output, model_runner_output)


def _has_a_stream_to_hold_up(scheduler: Any) -> bool:
    requests = [*scheduler.running, *islice(scheduler.waiting, 2)]
    kinds = (request.sampling_params.output_kind for request in requests)
    return len(requests) > 1 and any(kind != RequestOutputKind.FINAL_ONLY for kind in kinds)
