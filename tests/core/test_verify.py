"""`atom verify` passes what is sound, in every weight format, and fails what is not."""

import copy
import math
import sys

import pytest
import torch
from safetensors.torch import load_file

from atom_core import Runner
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.verification import reference_weights
from tests.support.cli import run
from tests.support.models import checkpoints, reference
from tests.support.models.quantization import FORMATS, save_pair

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def bare_install(monkeypatch):
    """transformers' own quantized layers, and the packages that they need, are out of reach."""
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.setattr("transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING", {})


@pytest.mark.parametrize("name", ["granite-moe", "deepseek-v4", "qwen3.5", "gpt-oss", "llama4"])
def test_verify_passes(tiny, name):
    assert "ATOM matches transformers" in run("verify", tiny(name))


def test_verify_passes_on_a_real_model():
    report = run("verify", reference.REAL_MODEL, "--json")
    assert len(report["errors"]) == 32
    assert report["serving"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("name", "weight", "stage"),
    [
        ("deepseek-v3", "model.layers.1.self_attn.kv_a_layernorm.weight", "layer 1"),
        ("deepseek-v4", "model.layers.2.post_attention_layernorm.weight", "layer 2"),
        ("llama", "model.embed_tokens.weight", "embeddings"),
        ("llama", "model.norm.weight", "logits"),
    ],
)
def test_verify_names_the_first_wrong_layer(tiny, monkeypatch, name, weight, stage):
    def spoiled(*arguments):
        runner = Runner(*arguments)
        runner.model.get_parameter(weight).mul_(1.05)
        return runner

    monkeypatch.setattr("atom_core.verification.verify.Runner", spoiled)
    assert run("verify", tiny(name), "--json", status=1)["first_difference"] == stage


@pytest.mark.parametrize("weight_format", FORMATS)
def test_each_format_is_dequantized_as_its_makers_do_and_passes(tmp_path, weight_format):
    quantized, dequantized = save_pair("gpt-oss" if weight_format == "mxfp4" else "llama", weight_format, tmp_path)
    tensors = reference_weights.dequantize_all(reference_weights.read_tensors(quantized), FORMATS[weight_format][1])
    torch.testing.assert_close(tensors, load_file(dequantized / "model.safetensors"), atol=0, rtol=0)
    assert run("verify", quantized, "--json")["quantization"] is None


@pytest.mark.parametrize(
    ("name", "weight_format", "stacked"),
    [("deepseek-v3", "fp8 blocks", False), ("qwen3-moe", "fp8 blocks", True), ("mixtral", "compressed int4", False)],
)
def test_quantized_experts_in_shards(tmp_path, name, weight_format, stacked):
    quantized, _ = save_pair(name, weight_format, tmp_path, stacked)
    checkpoints.shard(quantized)
    assert run("verify", quantized, "--json")["matches"]


@pytest.mark.parametrize("weight_format", ["compressed fp8 channel", "compressed int8"])
def test_activations_are_not_rounded(tmp_path, weight_format):
    quantized, _ = save_pair("llama", weight_format, tmp_path)
    declared = copy.deepcopy(FORMATS[weight_format][1])
    group = declared["config_groups"]["group_0"]
    group["input_activations"] = {**group["weights"], "strategy": "token", "dynamic": True}
    checkpoints.edit_config(quantized, quantization_config=declared | {"quantization_status": "compressed"})
    assert run("verify", quantized, "--json")["matches"]


@pytest.mark.parametrize("weight_format", ["fp8 blocks", "compressed int4", "quark mxfp4"])
def test_a_misread_format_is_caught(tmp_path, monkeypatch, weight_format):
    quantized, _ = save_pair("llama", weight_format, tmp_path)
    inputs = LazyMatrix.inputs

    def with_scales_reversed(self, columns, layout):
        matrix = inputs(self, columns, layout)
        return matrix if matrix.scales is None else matrix._replace(scales=matrix.scales.flip(1))

    monkeypatch.setattr(LazyMatrix, "inputs", with_scales_reversed)
    assert run("verify", quantized, "--json", status=1)["first_difference"] == "layer 0"


@pytest.mark.parametrize("name", ["llama-tied-biased", "gpt-oss", "granite-moe", "deepseek-v4", "qwen3.5-moe"])
def test_quantizing_on_load_is_a_cost_and_no_fault(tiny, monkeypatch, name):
    ids = torch.randint(Runner(tiny(name)).model.vocab_size // 2, (64,), generator=torch.Generator().manual_seed(0))
    exact = reference.logits(tiny(name), ids.tolist())
    for kind in ("int8", "int4"):
        monkeypatch.setenv("ATOM_QUANTIZE", kind)
        errors = (Runner(tiny(name)).logits(ids.tolist()) - exact).norm(dim=1) / exact.norm(dim=1)
        cost = run("verify", tiny(name), "--json")["quantization"]
        assert cost["kind"] == kind
        assert cost["median_error"] == pytest.approx(float(errors.median()), rel=0.01)


def test_quantizing_the_rest_of_a_quantized_checkpoint(tmp_path, monkeypatch):
    quantized, _ = save_pair("gpt-oss", "mxfp4", tmp_path)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    assert "That quantization error moves the logits by" in run("verify", quantized)


def test_a_wrong_quantizer_is_a_fault(tiny, monkeypatch):
    quantize = CpuKernels.quantize

    def with_large_scales(self, values, scales, weight, encoding):
        quantize(self, values, scales, weight, encoding)
        scales.mul_(1.05)

    monkeypatch.setattr(CpuKernels, "quantize", with_large_scales)
    monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    assert run("verify", tiny("llama"), "--json", status=1)["first_difference"] == "layer 0"


def test_a_nan_in_the_checkpoint_is_blamed_on_it(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors[UP][0, 0].fill_(math.nan))
    report = run("verify", folder, "--json", status=1)
    assert report["non_finite"]["atom"] == report["non_finite"]["transformers"] == "layer 1"
    assert all(map(math.isfinite, report["errors"].values()))
    assert "first at layer 1, so the checkpoint is at fault" in run("verify", folder, status=1)


def test_a_nan_in_atom_alone_is_a_difference(tiny, monkeypatch):
    monkeypatch.setattr(CpuKernels, "gated_mlp", lambda self, out, *inputs: out.fill_(math.nan))
    assert "first at layer 0: only ATOM gives NaN" in run("verify", tiny("llama"), status=1)


def test_weights_that_transformers_misses_are_not_drawn_at_random(tmp_path, monkeypatch):
    quantized, _ = save_pair("llama", "fp8 blocks", tmp_path)
    tensors = {name: tensor for name, tensor in reference_weights.read_tensors(quantized).items() if UP not in name}
    monkeypatch.setattr(reference_weights, "read_tensors", lambda folder: tensors)
    assert f"does not find 1 of its weights, such as {UP}" in run("verify", quantized, status=1)
