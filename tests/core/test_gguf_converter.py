"""Each family, as llama.cpp's own converter writes it. These run only where LLAMA_CPP_SOURCE names its source."""

import itertools

import gguf
import numpy as np
import pytest
import torch

from atom_core import CheckpointError, Runner
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.gguf import blocks
from atom_core.kernels.reference.dequantize import dequantize
from atom_core.speculation.records import Options
from atom_core.verification.reference import load_reference
from tests.support.core.drafting import Host, assert_drafts_as_stated
from tests.support.core.logits import assert_logits
from tests.support.kernels.tensors import REFERENCE
from tests.support.models import as_released, checkpoints, gguf_files, heads, quantization, reference

pytestmark = pytest.mark.usefixtures("own_cache")

# Longer than DeepSeek-V4's largest block.
TOKENS = checkpoints.prompt(140)
# The converter drops a Mistral's window.
FAMILIES = [name for name in gguf_files.FAMILIES if name not in ("mistral", "mixtral")]
WITH_VISION_ENCODERS = ["gemma3-with-vision", "llama4-text-only", "mistral3", "kimi-k2.5", "gemma4-unified"]
_ACTIVATION_SCALES = ["q_proj.input_scale", "k_proj.k_scale", "v_proj.v_scale"]


def converted(convert, name, root, *flags):
    """The file, and the logits of the model that it was made from."""
    released, saved = as_released.save_pair(name, root)
    return convert(released, root / "model.gguf", *flags), reference.logits(saved, TOKENS)


@pytest.mark.parametrize("name", FAMILIES + WITH_VISION_ENCODERS)
def test_each_family_matches_transformers(convert, tmp_path, name):
    file, expected = converted(convert, name, tmp_path)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)


_DENSE_LLAMA4 = {"num_local_experts": 0, "moe_layers": [], "interleave_moe_layer_step": 0}


@pytest.mark.parametrize(
    ("name", "changes"),
    [("mistral", {"sliding_window": None}), ("mixtral", {"sliding_window": None}), ("llama4", _DENSE_LLAMA4)],
    ids=["mistral", "mixtral", "dense-llama4"],
)
def test_a_family_without_its_window_or_its_experts(convert, tmp_path, name, changes):
    gguf_files.sized_model(name, **changes).save_pretrained(tmp_path / name)
    file = convert(tmp_path / name, tmp_path / "model.gguf")
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(tmp_path / name, TOKENS))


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


def even_importance(path, tensors):
    """An importance matrix, without which the quantizer refuses its smallest types."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, (data, _) in tensors.items():
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, data.shape[-1]), "float32"))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), "float32"))
    gguf_files.finish(writer)
    return path


@pytest.mark.slow
@torch.inference_mode()
def test_each_type_from_the_quantizer_matches_what_the_gguf_package_decodes(convert, tmp_path):
    gguf_files.sized_model("llama", num_hidden_layers=4, head_dim=64).save_pretrained(tmp_path / "saved")
    file = convert(tmp_path / "saved", tmp_path / "model.gguf")
    _, floats = gguf_files.contents_of(file)
    floats = {name: tensor for name, tensor in floats.items() if name.startswith("blk.") and "norm" not in name}
    kinds = dict(zip(floats, itertools.cycle(blocks.BLOCK_TYPES)))
    assert set(kinds.values()) == set(blocks.BLOCK_TYPES)
    flags = [flag for name, kind in kinds.items() for flag in ("--tensor-type", f"{name}={kind}")]
    file = convert.quantize(file, "Q8_0", "--imatrix", even_importance(tmp_path / "imatrix.gguf", floats), *flags)

    _, tensors = gguf_files.contents_of(file)
    for name, kind in kinds.items():
        stored, stored_kind = tensors[name]
        assert stored_kind == kind
        expected = torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))
        assert torch.equal(dequantize(blocks.to_matrix(kind, torch.tensor(stored), 256, REFERENCE.layout)), expected), (
            kind
        )
    expected = load_reference(locate(file))(torch.tensor([TOKENS])).logits[0]
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_nvfp4_from_modelopt_keeps_its_scales(convert, tmp_path, name):
    sizes = {"num_attention_heads": 4, "intermediate_size": 128}
    sizes |= {"moe_intermediate_size": 64} if "moe" in name else {}
    quantized, dequantized = quantization.save_pair(name, "modelopt nvfp4", tmp_path, **sizes)
    scales = {f"model.layers.0.self_attn.{module}": torch.tensor(0.5) for module in _ACTIVATION_SCALES}
    checkpoints.edit_tensors(quantized, lambda tensors: tensors.update(scales))
    file = convert(quantized, tmp_path / "model.gguf")
    assert {"blk.0.attn_q.scale", "blk.0.attn_q.input_scale", "blk.0.attn_k.k_scale"} < {
        *gguf_files.contents_of(file)[1]
    }
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(dequantized, TOKENS))


@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v32", "glm-dsa"])
def test_an_mtp_head_drafts_and_is_no_model_by_itself(convert, tmp_path, name):
    pair = heads.WithHead(name)
    folder = pair.save(tmp_path / "saved")
    assert_drafts_as_stated(Host(locate(convert(folder, tmp_path / "model.gguf")), Options("mtp", 3)), pair)
    with pytest.raises(CheckpointError, match="holds only a model's MTP head"):
        Runner(convert(folder, tmp_path / "head.gguf", "--mtp"))
