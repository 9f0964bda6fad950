import subprocess
import sys

import torch

from atom_core import Runner
from tests.support.models import reference
from tests.support.models.reference import PASSAGE, REAL_MODEL


def test_greedy_tokens_in_float32():
    prompts = reference.mixed_prompts()
    expected = reference.greedy(REAL_MODEL, prompts, 24)
    assert Runner(REAL_MODEL, torch.float32).generate(prompts, max_tokens=24) == expected
    assert min(map(len, expected)) < 24, "one prompt should end by itself"


def test_bfloat16_diverges_about_as_little_as_transformers():
    tokens = reference.tokenizer().encode(PASSAGE)
    exact = reference.logits(REAL_MODEL, tokens).double().log_softmax(-1)

    def divergence(logits):
        return float((exact.exp() * (exact - logits.double().log_softmax(-1))).sum(-1).mean())

    ours = divergence(Runner(REAL_MODEL, torch.bfloat16).logits(tokens))
    theirs = divergence(reference.logits(REAL_MODEL, tokens, torch.bfloat16))
    print(f"KL divergence from float32: ATOM {ours:.2e}, transformers {theirs:.2e}")
    assert ours <= 1.5 * theirs


def test_weights_stay_in_the_mapped_file():
    script = f"""
import torch
from atom_core import Runner, machine
from atom_core.checkpoint.files import locate

size, before = (locate({REAL_MODEL!r}) / "model.safetensors").stat().st_size, machine.private_memory()
runner = Runner({REAL_MODEL!r}, torch.float32)
runner.generate([[1, 2, 3]], 4)
assert {{parameter.dtype for parameter in runner.model.parameters()}} == {{torch.bfloat16}}
assert machine.private_memory() - before < 0.15 * size, machine.private_memory() - before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
