"""Checkpoints whose RoPE follows the length, and what transformers generates with them."""

import functools

import torch

from tests.support.models import checkpoints, reference

ORIGINAL = 48
CONTEXT = 160
NEW_TOKENS = 20
TEXT = checkpoints.prompt(CONTEXT)
PROMPTS = [TEXT[:length] for length in (100, 20, 70, 35, ORIGINAL - 1, ORIGINAL, ORIGINAL + 1)]
"""They all begin alike. Some stay short, some grow across the original length, and some begin beyond it."""


def save(kind, folder):
    """A Phi-3 with "longrope", or a Llama with "dynamic"."""
    if kind == "longrope":
        model = checkpoints.random_model("phi3-longrope", original_max_position_embeddings=ORIGINAL)
    else:
        model = checkpoints.random_model("rope-dynamic", max_position_embeddings=ORIGINAL)
    model.save_pretrained(folder)
    return folder


def fresh_model(folder):
    """transformers' dynamic RoPE remembers the longest sequence that it has seen."""
    return reference.load.__wrapped__(folder)


@torch.inference_mode()
def logits(folder, ids):
    return fresh_model(folder)(torch.tensor([ids])).logits[0]


@functools.cache
@torch.inference_mode()
def _generated(folder, ids, max_tokens):
    inputs = torch.tensor([ids])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model = fresh_model(folder)
    # Where Phi-3 drops its cache, older releases of transformers read only the newest token again.
    options["use_cache"] = model.config.model_type != "phi3"
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_tokens, **options)
    return output.sequences[0, len(ids) :].tolist(), torch.cat(output.logits).log_softmax(-1).amax(-1)


def greedy(folder, ids, max_tokens=NEW_TOKENS):
    return _generated(folder, tuple(ids), max_tokens)[0]


def logprobs(folder, ids, max_tokens=NEW_TOKENS):
    """Those of the greedy tokens."""
    return _generated(folder, tuple(ids), max_tokens)[1]


def assert_prompt_logprobs(folder, ids, their_logprobs):
    """Of each token but the first."""
    expected = logits(folder, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    torch.testing.assert_close(torch.tensor(their_logprobs), expected, atol=1e-4, rtol=0)


def assert_answer(folder, ids, tokens, their_logprobs, max_tokens=NEW_TOKENS):
    assert list(tokens) == greedy(folder, ids, max_tokens), f"after a prompt of {len(ids)}"
    torch.testing.assert_close(torch.tensor(their_logprobs), logprobs(folder, ids, max_tokens), atol=1e-4, rtol=0)
