"""Checks of quantized checkpoints, and changes to their configs."""

import copy

from atom_core import Runner
from atom_core.checkpoint.config import Config
from tests.support.core.logits import TOKENS, assert_logits, in_chunks
from tests.support.models import reference
from tests.support.models.quantization import FORMATS


def assert_matches_dequantized(quantized, dequantized):
    runner = Runner(quantized)
    expected = reference.logits(dequantized, TOKENS)
    assert runner.model.weight_bytes < 0.8 * (dequantized / "model.safetensors").stat().st_size
    assert_logits(runner.logits(TOKENS), expected)
    # Single tokens take MLA's absorbed form and the other matrix kernel.
    assert_logits(in_chunks(runner.model, 1), expected)


def changed_config(weight_format, path, value):
    config = section = copy.deepcopy(FORMATS[weight_format][1])
    *parents, key = path.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value
    return Config({"quantization_config": config})
