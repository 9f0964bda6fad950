"""Wrappers of vLLM's scheduler, for what drafts and images need from it."""

from typing import Any

from atom_vllm.translation import checkpoint


def schedule_drafts(initialize: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM pads a new request of one token with drafts, to fit a captured graph, unless it has a table of their counts.

    It then reports the padding's rows as prompt logprobs, with the tokens that an earlier request left behind.
    """
    initialize(scheduler, *args, **kwargs)
    if scheduler.num_spec_tokens and scheduler.dynamic_sd_lookup is None:
        scheduler.dynamic_sd_lookup = [scheduler.num_spec_tokens] * (scheduler.max_num_running_reqs + 1)
    options = checkpoint.speculation_of(scheduler.vllm_config)
    if options and options.model:  # the draft's caches need pages ahead, which n-grams do not
        scheduler.num_lookahead_tokens = options.max_drafts


def stop_before_a_cut_image(
    schedule: Any,
    scheduler: Any,
    request: Any,
    num_computed_tokens: int,
    num_new_tokens: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Despite --disable-chunked-mm-input, older versions cut an image that is cached or that starts a step."""
    if scheduler.scheduler_config.disable_chunked_mm_input:
        for place in (image.mm_position for image in request.mm_features):
            if place.offset < num_computed_tokens + num_new_tokens < place.offset + place.length:
                num_new_tokens = max(0, place.offset - num_computed_tokens)
    return schedule(scheduler, request, num_computed_tokens, num_new_tokens, *args, **kwargs)
