"""Holds a request, with all of its prompts and samples, to the limits on what it may return."""

from typing import Any

from sglang.srt.sampling.sampling_params import SamplingParams

from atom_core.hosting.limits import begin_request, count_prompt, max_new_tokens
from atom_core.settings import Settings
from atom_sglang.errors import RequestError

# Each is a request of its own in three processes, however short it is.
_MAX_SEQUENCES = 2**17


def begin(request: Any) -> None:
    """Before SGLang splits a request into its prompts, and copies its fields for every sample."""
    prompts = request.input_ids if request.text is None else request.text
    is_batch = isinstance(prompts, list) and prompts and isinstance(prompts[0], list | str)
    given = request.sampling_params if isinstance(request.sampling_params, list) else [request.sampling_params or {}]
    count = (len(prompts) if is_batch else 1) * max((sampling.get("n", 1) for sampling in given), default=1)
    if count > _MAX_SEQUENCES:
        raise RequestError(
            f"ATOM takes at most {_MAX_SEQUENCES} sequences in a request, and this one has {count}. "
            "Ask for fewer samples or prompts."
        )
    begin_request()


def add_prompt(prompt: Any, length: int, manager: Any) -> None:
    """Counts one prompt of `length` tokens to continue, and raises once its request is over a limit."""
    config = manager.model_config
    sampling = (manager.preferred_sampling_params or {}) | prompt.sampling_params
    wanted = sampling.get("max_new_tokens", SamplingParams().max_new_tokens)
    length = min(length, config.context_len)
    new_tokens = max_new_tokens(None if sampling.get("use_remaining_context") else wanted, length, config.context_len)

    numbers = 0
    if prompt.return_logprob:
        start = length if prompt.logprob_start_len in (None, -1) else min(prompt.logprob_start_len, length)
        per_position = 1 + (prompt.top_logprobs_num or 0) + len(prompt.token_ids_logprob or ())
        numbers += (length - start + new_tokens) * per_position
    if prompt.return_hidden_states:
        numbers += (length + new_tokens if prompt.return_hidden_states is True else 1) * config.hidden_size

    if excess := count_prompt(tokens=length + new_tokens, logprobs=numbers, samples=sampling.get("n", 1)):
        note = " Each number of a hidden state counts as a logprob." if prompt.return_hidden_states else ""
        raise RequestError(excess + note)


def cuts_inputs(manager: Any) -> bool:
    """Whether an input to pool that is too long is cut, unless its request says otherwise."""
    return bool(manager.allow_auto_truncate) or Settings.from_environment().truncate
