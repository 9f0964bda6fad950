"""The 8-bit cache."""

import pytest
import torch

from atom_core import CheckpointError
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.errors import UnsupportedError
from tests.support.core.logits import TOKENS, in_chunks
from tests.support.kernels.fp8 import assert_rounds_as_torch
from tests.support.models import checkpoints, fp8_cache, reference


def load(folder, dtype=torch.float32, fp8_cache=True):
    model = Backbone(fp8_cache=fp8_cache, images=False).build(Config.read(folder), dtype)
    plan_load(model, folder).bind(model.context.device)
    return model


def test_rounding(cpu):
    assert_rounds_as_torch(cpu)


@pytest.mark.parametrize("has_scales", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt-oss", "deepseek-v3", "qwen3-next"])
@torch.inference_mode()
def test_it_computes_what_transformers_does_with_a_rounded_cache(tiny, tmp_path, name, has_scales):
    folder = fp8_cache.save_with_scales(name, tmp_path) if has_scales else tiny(name)
    expected = fp8_cache.logits(folder, TOKENS, has_scales)
    model = load(folder)
    for size in (len(TOKENS), 1):
        fp8_cache.assert_rounded_alike(in_chunks(model, size), expected, reference.logits(folder, TOKENS))


@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
def test_it_holds_twice_the_tokens(tiny, name):
    small, large = (load(tiny(name), torch.bfloat16, fp8).cache_specs.values() for fp8 in (True, False))
    assert [2 * spec.bytes_per_token for spec in small] == [spec.bytes_per_token for spec in large]


@pytest.mark.parametrize("name", ["deepseek-v32", "deepseek-v4"])
def test_sparse_attention_refuses_it(tiny, name):
    with pytest.raises(UnsupportedError, match="no 8-bit cache"):
        load(tiny(name))


def test_a_scale_of_zero_is_refused(tmp_path):
    folder = fp8_cache.save_with_scales("llama", tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.self_attn.k_scale"].zero_())
    with pytest.raises(CheckpointError, match=r"layers\.1\.self_attn\.k_scale is 0"):
        load(folder)
