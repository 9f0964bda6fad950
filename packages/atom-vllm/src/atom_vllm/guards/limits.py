"""Bounds the memory that one request can take with what it returns."""

from typing import Any

from vllm.exceptions import VLLMValidationError

from atom_core.hosting.limits import count_prompt, max_new_tokens

_MIN_TOKENS = 256  # about what the state of a sample takes, however short it is


def check_size(params: Any, prompt_length: int, model_config: Any) -> None:
    """Raises if the answers to one prompt, or to all of an HTTP request's so far, could outgrow the limits."""

    def reported(top: int | None) -> int:
        """At one position: the token's own logprob, and those of the top tokens."""
        return 0 if top is None else 1 + (model_config.get_vocab_size() if top < 0 else top)

    new_tokens = max_new_tokens(params.max_tokens, prompt_length, model_config.max_model_len)
    for_each_new_token = reported(params.logprobs) + len(params.logprob_token_ids or ())
    for_the_prompt = prompt_length * reported(params.prompt_logprobs)
    if (listed := getattr(params, "prompt_logprob_token_ids", None)) is not None:
        for_the_prompt += len(listed) * len(listed[0])
    # Beam search sends many such requests in turn, and keeps none.
    is_one_step = params.n == 1 and params.max_tokens == 1 and not for_the_prompt
    excess = count_prompt(
        tokens=max(prompt_length + new_tokens, _MIN_TOKENS),
        logprobs=for_the_prompt + new_tokens * for_each_new_token,
        samples=params.n,
        alone=is_one_step,
    )
    if excess:
        raise VLLMValidationError(excess)


def check_pooled_size(params: Any, prompt_length: int, model_config: Any) -> None:
    """As `check_size`, for an input to pool. Each number of its result counts as a token."""
    rows = prompt_length if params.task in ("token_embed", "token_classify") else 1
    width = model_config.hf_config.num_labels if params.task == "token_classify" else model_config.get_hidden_size()
    if excess := count_prompt(tokens=prompt_length + rows * width):
        raise VLLMValidationError(excess)
