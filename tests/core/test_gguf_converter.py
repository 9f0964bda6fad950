"""Each family, as llama.cpp's own converter writes it. These run only where LLAMA_CPP_SOURCE names its source."""

import pytest
import torch

from atom_core import CheckpointError, Runner
from atom_core.checkpoint.files import locate
from atom_core.speculation.records import Options
from atom_core.verification.reference import load_reference
from tests.support.core.drafting import Host, assert_drafts_as_stated
from tests.support.core.logits import assert_logits
from tests.support.models import as_released, checkpoints, gguf_files, heads, reference

pytestmark = pytest.mark.usefixtures("own_cache")

# Longer than DeepSeek-V4's largest block.
TOKENS = checkpoints.prompt(140)
# The converter drops a Mistral's window.
FAMILIES = [name for name in gguf_files.FAMILIES if name not in ("mistral", "mixtral")]
WITH_VISION_ENCODERS = ["gemma3-with-vision", "llama4-text-only", "mistral3", "kimi-k2.5"]


def converted(convert, name, root, *flags):
    """The file, and the logits of the model that it was made from."""
    released, saved = as_released.save_pair(name, root)
    return convert(released, root / "model.gguf", *flags), reference.logits(saved, TOKENS)


@pytest.mark.parametrize("name", FAMILIES + WITH_VISION_ENCODERS)
def test_each_family_matches_transformers(convert, tmp_path, name):
    file, expected = converted(convert, name, tmp_path)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)


@pytest.mark.parametrize("name", ["llama-tied-biased", "gemma4", "gemma4-moe", "gpt-oss"])
def test_fused_projections(convert, tmp_path, name):
    file, expected = converted(convert, name, tmp_path, "--fuse-qkv")
    assert b"attn_qkv" in file.read_bytes()
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)


@pytest.mark.parametrize("name", ["smollm3", "phi3", "gemma4-moe", "gpt-oss", "llama4", "glm-dsa", "deepseek-v4"])
@torch.inference_mode()
def test_a_quantized_file_matches_what_the_gguf_package_decodes(convert, tmp_path, name):
    file, _ = converted(convert, name, tmp_path, "--fuse-qkv")
    file = convert.quantize(file, "Q4_0")
    expected = load_reference(locate(file))(torch.tensor([TOKENS])).logits[0]
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)


@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v32", "glm-dsa"])
def test_an_mtp_head_drafts_and_is_no_model_by_itself(convert, tmp_path, name):
    pair = heads.WithHead(name)
    folder = pair.save(tmp_path / "saved")
    assert_drafts_as_stated(Host(locate(convert(folder, tmp_path / "model.gguf")), Options("mtp", 3)), pair)
    with pytest.raises(CheckpointError, match="holds only a model's MTP head"):
        Runner(convert(folder, tmp_path / "head.gguf", "--mtp"))
