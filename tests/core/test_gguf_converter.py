"""Each family, as llama.cpp's own converter writes it. These run only where LLAMA_CPP_SOURCE names its source."""

import pytest
import torch

from atom_core import Runner
from tests.support.core.logits import TOKENS, assert_logits
from tests.support.models import reference

pytestmark = pytest.mark.usefixtures("own_cache")

FAMILIES = [
    "llama-tied-biased",
    "rope-llama3",
    "qwen2",
    "qwen2-moe",
    "qwen3",
    "qwen3-moe",
    "granite",
    "granite-moe",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(convert, tiny, tmp_path, name):
    file = convert(tiny(name), tmp_path / "model.gguf")
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(tiny(name), TOKENS))


@pytest.mark.parametrize("name", ["llama-tied-biased", "qwen3-moe"])
def test_fused_projections(convert, tiny, tmp_path, name):
    file = convert(tiny(name), tmp_path / "model.gguf", "--fuse-qkv")
    assert b"attn_qkv" in file.read_bytes()
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(tiny(name), TOKENS))
