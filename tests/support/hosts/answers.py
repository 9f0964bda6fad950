"""Prompts for either host, and how its answers must compare with transformers'."""

import pytest

from tests.support.hosts import HOST, per_host
from tests.support.hosts.interface import tokens_of
from tests.support.models import reference
from tests.support.models.checkpoints import prompt

PROMPTS = [prompt(length, seed=length) for length in (1, 9, 150, 33)]
SHORT_PROMPTS = [prompt(length, seed=length) for length in (1, 9, 70, 33)]
CHUNKED = per_host(vllm={"step_tokens": 32, "page_size": 16}, sglang={"step_tokens": 64})
"""Options that cut the longest prompt, and let it hit the prefix cache."""


def assert_tokens(llm, model, prompts, max_tokens):
    """The greedy tokens are transformers'. Returns the outputs."""
    outputs = llm.generate(prompts, max_tokens)
    assert tokens_of(outputs) == reference.greedy(model, prompts, max_tokens)
    return outputs


def logprobs_after(model, ids, tokens):
    """transformers' logprobs [tokens, vocab] at each of the tokens that follow a prompt."""
    return reference.logits(model, ids + tokens).log_softmax(-1)[len(ids) - 1 : -1]


def assert_logprobs(model, prompts, outputs):
    for ids, output in zip(prompts, outputs, strict=True):
        rows = logprobs_after(model, ids, output.tokens)
        assert output.logprobs == pytest.approx(rows[range(len(rows)), output.tokens].tolist(), abs=1e-4)


def assert_like_transformers(llm, model, prompts, max_tokens, min_cached=64):
    """Tokens and logprobs, cold and after a prefix hit, and the tokens when no logprobs are asked for."""
    expected = reference.greedy(model, prompts, max_tokens)
    for _ in range(2):
        outputs = llm.generate(prompts, max_tokens, logprobs=0)
        assert tokens_of(outputs) == expected
        assert_logprobs(model, prompts, outputs)
    longest = max(outputs, key=lambda output: output.num_prompt_tokens)
    assert longest.num_cached_tokens >= min_cached
    assert tokens_of(llm.generate(prompts, max_tokens)) == expected


def assert_chat(output, prompt_ids, tokens):
    """Only vLLM tells which tokens a conversation became."""
    assert output.tokens == tokens
    assert output.num_prompt_tokens == len(prompt_ids)
    if HOST == "vllm":
        assert output.native.prompt_token_ids == prompt_ids
