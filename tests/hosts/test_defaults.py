"""What users get with no flags: 16-bit activations, and integer kernels for 4-bit weights."""

import pytest
import torch

from tests.support.hosts import host
from tests.support.models import (
    checkpoints,
    quantization,
    reference,
)
from tests.support.models.checkpoints import prompt

PROMPTS = [prompt(length, seed) for seed, length in enumerate((3, 21, 70))]
NEW_TOKENS = 12
# Rounding inputs to 8 bits in groups of 32 errs about twice as much as rounding them to bfloat16.
ERROR_FACTORS = {"bfloat16": 1.0, "4 bits": 2.5}


def save(case, root):
    """A checkpoint that declares bfloat16, and the folder in which transformers finds the same weights."""
    if case == "bfloat16":
        checkpoints.random_model("qwen3").bfloat16().save_pretrained(root)
        return root, root
    quantized, dequantized = quantization.save_pair("qwen3", "compressed int4", root)
    checkpoints.edit_config(quantized, dtype="bfloat16")
    return quantized, dequantized


@pytest.mark.every_version
@pytest.mark.parametrize("case", ERROR_FACTORS)
def test_the_default_dtype_is_near_transformers(tmp_path, case):
    """The measure is the error that transformers itself has in bfloat16, against its own float32."""
    served, dequantized = save(case, tmp_path)
    with host.engine(served, dtype="auto") as llm:
        assert llm.dtype == torch.bfloat16
        outputs = llm.generate(PROMPTS, NEW_TOKENS, logprobs=0, prompt_logprobs=0)
    ours = []
    theirs = []
    regrets = []
    for ids, output in zip(PROMPTS, outputs, strict=True):
        assert len(output.tokens) == NEW_TOKENS
        sequence = ids + output.tokens
        following = (range(len(sequence) - 1), sequence[1:])
        exact = reference.logits(dequantized, sequence[:-1]).log_softmax(-1)
        rounded = reference.logits(dequantized, sequence[:-1], torch.bfloat16).log_softmax(-1)
        ours.append((torch.tensor(output.prompt_logprobs + output.logprobs) - exact[following]).abs())
        theirs.append((rounded - exact).abs().flatten())
        regrets.append((exact.max(-1).values - exact[following])[-NEW_TOKENS:])
    error = torch.cat(ours).mean()
    allowed = ERROR_FACTORS[case] * torch.cat(theirs)
    assert 1e-4 < error <= allowed.mean()  # with no error at all, float32 would have run
    assert torch.cat(regrets).max() <= allowed.max()
