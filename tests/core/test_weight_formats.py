import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.quantization_config import read_weight_format
from atom_core.checkpoint.safetensors import read_headers
from atom_core.errors import UnsupportedError
from atom_core.hosting.source import Source
from atom_core.verification import verify
from tests.support.core.formats import assert_matches_dequantized, changed_config
from tests.support.models import checkpoints
from tests.support.models.checkpoints import edit_config, edit_tensors
from tests.support.models.quantization import FORMATS, save_pair
from tests.support.strategies import json_values

MODULE = "model.layers.1.mlp.experts.2.up_proj"
EXPERT = f"{MODULE}.weight"


@pytest.mark.parametrize("weight_format", [name for name in FORMATS if name != "mxfp4"])
def test_dense_layers_experts_and_mla(tmp_path, weight_format):
    assert_matches_dequantized(*save_pair("deepseek-v3", weight_format, tmp_path))


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("name", "weight_format", "options"),
    [
        ("gpt-oss", "mxfp4", {"hidden_size": 96, "intermediate_size": 96}),
        ("gpt-oss", "mxfp4", {}),
        ("qwen3-moe", "fp8 blocks", {"stacked": True}),
        ("granite-moe", "fp8 channel", {}),
        ("gpt-oss", "fp8 blocks", {}),
        ("minimax-m2", "fp8 blocks", {}),
        ("llama-tied-biased", "compressed int4 asymmetric", {}),
        ("llama-tied-biased", "compressed int4", {"embeddings": True}),
        ("llama", "compressed int8 packed", {"embeddings": True}),
        ("llama-tied-biased", "gptq reordered", {}),
        ("mixtral", "awq", {}),
    ],
    ids=str,
)
def test_other_layouts(tmp_path, monkeypatch, name, weight_format, options, back_end):
    monkeypatch.setenv("ATOM_KERNELS", back_end)
    assert_matches_dequantized(*save_pair(name, weight_format, tmp_path, **options))


@pytest.mark.parametrize("intermediate_size", [96, 192, 160], ids=["square gate and up", "square down", "neither"])
def test_qwen3_vls_stacks_of_fp8_with_their_inputs_first(tmp_path, intermediate_size):
    quantized, dequantized = save_pair(
        "qwen3-vl-moe", "fp8 blocks", tmp_path, stacked=True, moe_intermediate_size=intermediate_size
    )

    def transpose(tensors):
        stacks = [name for name in tensors if ".experts." in name]
        assert {tensors[name].dtype for name in stacks} == {torch.float8_e4m3fn, torch.float32}
        tensors.update({name: tensors[name].mT.contiguous() for name in stacks})

    edit_tensors(quantized, transpose)
    assert_matches_dequantized(quantized, dequantized)
    if intermediate_size == 160:  # transformers tells how a stack lies by its shape, which fails for a square one
        assert verify.compare(str(quantized), tokens=20, dtype="float32")["matches"]


_MINIMAX_SIZES = {
    "dense_intermediate_size": 128,
    "shared_intermediate_size": 64,
    "rotary_dim": 16,
    "index_head_dim": 32,
}
_NVFP4_EXPERTS = {"layers.0.experts": {"quant_algo": "NVFP4", "group_size": 16}}
_MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": _NVFP4_EXPERTS}


@pytest.mark.parametrize(
    ("name", "weight_format", "declared"),
    [
        ("deepseek-v4", "fp8 blocks", {**FORMATS["fp8 blocks"][1], **_MIXED, "moe_quant_algo": "NVFP4"}),
        (
            "minimax-m3-text-only",
            "mxfp8",
            {
                "quant_method": "modelopt",
                **_MIXED,
                "quantized_layers": {**_NVFP4_EXPERTS, "a": {"quant_algo": "MXFP8"}},
            },
        ),
    ],
)
def test_experts_in_nvfp4_beside_fp8(tmp_path, name, weight_format, declared):
    sizes = _MINIMAX_SIZES if "minimax" in name else {}
    quantized, dequantized = save_pair(name, weight_format, tmp_path, experts_format="modelopt nvfp4", **sizes)
    edit_config(quantized, quantization_config=declared)
    assert any(name.endswith("_scale_2") for name in read_headers(quantized))
    assert_matches_dequantized(quantized, dequantized)
    assert verify.compare(str(quantized), tokens=20, dtype="float32")["matches"]


def test_576_rows_in_blocks_of_128(tmp_path):
    assert_matches_dequantized(*save_pair("deepseek-v3", "fp8 blocks", tmp_path, kv_lora_rank=512, qk_rope_head_dim=64))


def test_weights_stay_packed_in_the_mapped_file(tmp_path):
    sizes = {"hidden_size": 768, "moe_intermediate_size": 1024}
    quantized, _ = save_pair("deepseek-v3", "quark mxfp4", tmp_path, **sizes)
    script = f"""
import psutil
from atom_core import Runner

Runner({str(tmp_path / "dequantized")!r}).generate([list(range(40))], 3)  # so that the code itself is resident
before = psutil.Process().memory_info().rss
runner = Runner({str(quantized)!r})
runner.generate([list(range(40))], 3)
print(psutil.Process().memory_info().rss - before, runner.model.weight_bytes)
"""
    resident, stored = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    print(f"resident memory grew by {resident / stored:.2f} times the weights")
    assert resident < 1.25 * stored


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}_scale_inv"), f"Missing tensors: {EXPERT}_scale"),
        (lambda t: t.update({f"{EXPERT}_scale_inv": torch.ones(3, 3)}), "has shape [3, 3], expected [1, 2]"),
        (lambda t: t.update({EXPERT: t[EXPERT].float()}), f"Unexpected tensors: {EXPERT}_scale_inv"),
        (lambda t: t.update({EXPERT: t[EXPERT].to(torch.float8_e5m2)}), "float8_e5m2"),
    ],
    ids=["no scales", "misshapen scales", "scales beside plain weights", "another FP8"],
)
def test_broken_quantized_tensor(tmp_path, change, message):
    quantized, _ = save_pair("qwen3-moe", "fp8 blocks", tmp_path)
    edit_tensors(quantized, change)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        Runner(quantized)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{MODULE}.g_idx"), f"Missing tensors: {MODULE}.g_idx"),
        (lambda t: t.pop(f"{MODULE}.qzeros"), f"Missing tensors: {MODULE}.qzeros"),
        (lambda t: t[f"{MODULE}.g_idx"].add_(1), "outside the 3"),
        (
            lambda t: t.update({f"{MODULE}.qweight": t[f"{MODULE}.qweight"][1:]}),
            "has shape [23, 96], expected [24, 96]",
        ),
    ],
    ids=["no order", "no zeros", "a group too many", "misshapen"],
)
def test_broken_gptq_tensor(tmp_path, change, message):
    quantized, _ = save_pair("qwen3-moe", "gptq reordered", tmp_path)
    edit_tensors(quantized, change)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        Runner(quantized)


def test_gptq_as_older_tools_wrote_it(tmp_path):
    """Declared in a file of its own, and with a bias of zeros for every layer."""
    quantized, dequantized = save_pair("llama", "gptq reordered", tmp_path)
    edit_config(quantized, ["quantization_config"])
    (quantized / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "desc_act": true}')

    def add_biases(tensors):
        scales = {name: tensor for name, tensor in tensors.items() if name.endswith(".scales")}
        tensors.update({name.replace("scales", "bias"): tensor[0] * 0 for name, tensor in scales.items()})

    edit_tensors(quantized, add_biases)
    assert_matches_dequantized(quantized, dequantized)


def test_what_only_a_cpu_runs_is_refused_for_a_gpu(tmp_path):
    quantized, _ = save_pair("llama", "modelopt nvfp4", tmp_path)
    with pytest.raises(UnsupportedError, match="NVFP4 only on a CPU"):
        Source(str(quantized)).check(Backbone().build(Config.read(quantized), torch.float32), on_gpu=True)


def test_a_plain_tensor_needs_no_place_in_the_ignore_list(tmp_path):
    quantized, dequantized = save_pair("qwen3-moe", "fp8 blocks", tmp_path)
    plain = {}
    edit_tensors(dequantized, lambda tensors: plain.update({EXPERT: tensors[EXPERT]}))
    edit_tensors(quantized, lambda tensors: (tensors.pop(f"{EXPERT}_scale_inv"), tensors.update(plain)))
    assert_matches_dequantized(quantized, dequantized)


@pytest.mark.parametrize(
    ("weight_format", "key", "entry"),
    [("fp8 blocks", "modules_to_not_convert", "self_attn.o_proj"), ("compressed int4", "ignore", "re:.*o_proj")],
)
def test_ignore_list_is_checked_against_the_tensors_even_when_nested(tmp_path, weight_format, key, entry):
    quantized, dequantized = save_pair("qwen3-moe", weight_format, tmp_path, stacked=weight_format == "fp8 blocks")
    section = json.loads((quantized / "config.json").read_text())["quantization_config"]
    edit_config(quantized, ["quantization_config"], text_config={"quantization_config": section})
    assert_matches_dequantized(quantized, dequantized)
    edit_config(quantized, text_config={"quantization_config": {**section, key: [entry]}})
    with pytest.raises(CheckpointError, match=r"leaves them out: model\.layers\.0\.self_attn\.o_proj"):
        Runner(quantized)


@pytest.mark.parametrize(
    ("weight_format", "path", "value", "name"),
    [
        ("fp8 blocks", "quant_method", "bitsandbytes", "bitsandbytes"),
        ("gptq symmetric", "bits", 3, "gptq.* 3 bits"),
        ("gptq symmetric", "checkpoint_format", "marlin", "marlin"),
        ("gptq symmetric", "group_size", 24, "groups of 24"),
        ("auto-round", "packing_format", "auto_round:llm_compressor", "auto-round packed as auto_round:llm_c"),
        ("auto-round", "extra_config.lm_head", {"bits": 2}, "auto-round .* 2 bits"),
        ("auto-round", "data_type", "mx_fp", "auto-round .* mx_fp"),
        ("fp8 blocks", "moe_quant_algo", "INT4", "experts in INT4"),
        ("awq", "version", "gemv", "awq gemv"),
        ("modelopt nvfp4", "quant_algo", "NVFP4_AWQ", "modelopt NVFP4_AWQ"),
        ("fp8 blocks", "fmt", "e5m2", "fp8 e5m2"),
        ("compressed mxfp4", "format", "nvfp4-pack-quantized", "nvfp4"),
        ("compressed int4", "config_groups.group_0.weights.num_bits", 3, "int3"),
        ("compressed int4", "config_groups.group_0.weights.group_size", 24, "groups of 24"),
        ("compressed int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("compressed int4", "transform_config", {"config_groups": {}}, "transforms"),
        ("quark mxfp4", "global_quant_config.weight.dtype", "fp6_e3m2", "quark fp6_e3m2"),
        ("quark mxfp4", "export.weight_format", "fake_quantized", "fake_quantized"),
        ("quark mxfp4", "algo_config", [{"name": "rotation"}], "rotations"),
    ],
)
def test_other_formats_are_refused_by_name(weight_format, path, value, name):
    with pytest.raises(CheckpointError, match=f"does not support the weight format .*{name}"):
        read_weight_format(changed_config(weight_format, path, value))


def _paths(section, prefix=""):
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{key}.")


@pytest.mark.parametrize(
    "weight_format",
    [
        "fp8 blocks",
        "compressed fp8 blocks",
        "compressed int4",
        "quark mxfp4",
        "awq",
        "auto-round",
        "mxfp8",
        "gptq reordered",
        "modelopt nvfp4",
    ],
)
@given(data=st.data(), value=json_values)
def test_a_damaged_format_is_read_or_refused(weight_format, data, value):
    path = data.draw(st.sampled_from(list(_paths(FORMATS[weight_format][1]))))
    try:
        schemes = read_weight_format(changed_config(weight_format, path, value)).schemes
    except CheckpointError:
        return
    assert all(size is None or size > 0 for scheme in schemes for size in (scheme.block_rows, scheme.block_columns))


@pytest.mark.parametrize("weight_format", ["quark fp8 tensor", "quark fp8 channel", "quark mxfp4"])
def test_gpt_oss_as_quark_writes_it(tmp_path, weight_format):
    """One linear layer per expert. They are square here, so only the names can tell their orientation."""
    quantize, config = FORMATS[weight_format]
    dequantized = tmp_path / "dequantized"
    quantized = tmp_path / "quantized"
    checkpoints.save("gpt-oss", dequantized)
    shutil.copytree(dequantized, quantized)
    exact_weights = {}

    def cut_stacks(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, part = key.rsplit(".", 1)
            results = [quantize(weight.T.contiguous()) for weight in tensors.pop(key)]
            exact_weights[key] = torch.stack([weight.T for _, weight in results])
            for i, ((stored, _), bias) in enumerate(zip(results, tensors.pop(f"{key}_bias"), strict=True)):
                tensors[f"{experts}.{i}.{part}.bias"] = bias.clone()
                tensors.update({f"{experts}.{i}.{part}.weight{suffix}": stored[suffix] for suffix in stored})

    edit_tensors(quantized, cut_stacks)
    edit_config(quantized, quantization_config=config)
    edit_tensors(dequantized, lambda tensors: tensors.update(exact_weights))
    assert_matches_dequantized(quantized, dequantized)
    assert verify.compare(str(quantized), tokens=20)["matches"]
