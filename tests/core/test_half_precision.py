"""Every family in bfloat16 and float16 errs no more than transformers does in the same type."""

import pytest
import torch
import transformers

from atom_core import Runner
from tests.support.core.logits import TOKENS, in_chunks, without_choices
from tests.support.models import checkpoints
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY

HALVES = (torch.bfloat16, torch.float16)


def save(name, folder, **changes):
    """With weights that both 16-bit types hold exactly, so that only the arithmetic differs."""
    model = checkpoints.random_model(name, **changes)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.bfloat16().half())
    model.save_pretrained(folder)
    return folder


@torch.inference_mode()
def their_logits(folder, dtype, prompts):
    (name,) = transformers.PreTrainedConfig.get_config_dict(folder)[0]["architectures"]
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return getattr(transformers, name).from_pretrained(folder, **options)(torch.tensor(prompts)).logits.flatten(0, 1)


def errors(logits, exact, dtype):
    """Of each token, as a share of its length, in units of the type's precision."""
    return (logits.float() - exact).norm(dim=1) / exact.norm(dim=1) / torch.finfo(dtype).eps


def their_errors(name, folder, dtype, prompts, exact):
    if name == "deepseek-v4":
        dtype = torch.bfloat16  # transformers cannot run it in float16
    return errors(their_logits(folder, dtype, prompts), exact, dtype)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_every_token_where_rounding_can_tip_no_choice(tmp_path, name):
    folder = save(name, tmp_path, **without_choices(name))
    exact = their_logits(folder, torch.float32, [TOKENS])
    for dtype in HALVES:
        theirs = their_errors(name, folder, dtype, [TOKENS], exact)
        runner = Runner(folder, dtype)
        for logits in (runner.logits(TOKENS), in_chunks(runner.model, 1)):
            ours = errors(logits, exact, dtype)
            assert 0 < ours.mean() <= theirs.mean()
            assert ours.max() <= theirs.max() + theirs.mean()  # the worst of a few tokens is itself a noisy figure


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH_FAMILY if without_choices(name)])
def test_the_median_token_where_it_can(tmp_path, name):
    """A tipped choice of experts or rows moves a token far, in transformers as in ATOM, so this takes many tokens."""
    folder = save(name, tmp_path)
    prompts = [checkpoints.prompt(48, seed) for seed in range(16)]
    exact = their_logits(folder, torch.float32, prompts)
    for dtype in HALVES:
        runner = Runner(folder, dtype)
        ours = errors(torch.cat([runner.logits(ids) for ids in prompts]), exact, dtype)
        theirs = their_errors(name, folder, dtype, prompts, exact)
        assert 0 < ours.median() <= theirs.median()
