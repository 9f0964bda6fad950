"""Shortens chunks, and decodes between them, while a stream runs beside a prompt. The user's own chunk size wins."""

import time
from collections.abc import Callable
from typing import Any

from atom_core.hosting.pacing import Pacer

_MICROSECONDS = 1e6


def attach(initialize: Callable[..., None], scheduler: Any) -> None:
    """Wraps the scheduler's setup of chunks."""
    from sglang.srt.runtime_context import get_server_args

    initialize(scheduler)
    # The record keeps what the user gave.
    given = get_server_args()
    is_wanted = given.chunked_prefill_size is None and scheduler.chunked_prefill_size
    # The delayer needs all DP ranks to consider prompts in the same steps, and each would pace for its own streams.
    scheduler.atom_pacer = Pacer() if is_wanted and not given.enable_prefill_delayer else None
    scheduler.atom_usual_interval = scheduler.prefill_decode_interval


def choose_prompts(original: Callable[..., Any], scheduler: Any, running_batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the choice of a prefill batch."""
    if _pacer(scheduler) is None:
        return original(scheduler, running_batch, *args, **kwargs)
    most = scheduler.chunked_prefill_size
    scheduler.prefill_decode_interval = scheduler.atom_usual_interval
    if _has_a_stream_to_hold_up(scheduler, running_batch):
        num_decoding = len(running_batch.reqs)
        paced = scheduler.atom_pacer.prompt_tokens(num_decoding, multiple_of=scheduler.page_size)
        if scheduler.is_mixed_chunk:
            paced += num_decoding  # which SGLang takes out of the chunk
        scheduler.chunked_prefill_size = min(most, paced)
        # Otherwise SGLang decodes only once no prompt is left.
        scheduler.prefill_decode_interval = scheduler.atom_usual_interval or 1
    try:
        return original(scheduler, running_batch, *args, **kwargs)
    finally:
        scheduler.chunked_prefill_size = most


def time_step(run_batch: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a step, which on a CPU has finished when this returns."""
    if _pacer(scheduler) is None or not batch.forward_mode.is_extend():
        return run_batch(scheduler, batch, *args, **kwargs)
    prompt_tokens = batch.extend_num_tokens
    start = time.perf_counter()
    result = run_batch(scheduler, batch, *args, **kwargs)
    # Each TP rank has a scheduler, and all must choose the same chunks.
    tp = scheduler.tp_worker.model_runner.model.core.context.groups.tp
    slowest = tp.largest(round((time.perf_counter() - start) * _MICROSECONDS))
    scheduler.atom_pacer.observe(prompt_tokens, slowest / _MICROSECONDS)
    return result


def _pacer(scheduler: Any) -> Pacer | None:
    """None too if `attach` did not fit this release."""
    return getattr(scheduler, "atom_pacer", None)


def _has_a_stream_to_hold_up(scheduler: Any, running_batch: Any) -> bool:
    first_waiting = scheduler.waiting_queue[:2]
    rivals = [*running_batch.reqs, *first_waiting] if len(first_waiting) > 1 else running_batch.reqs
    return any(request.stream for request in rivals)
