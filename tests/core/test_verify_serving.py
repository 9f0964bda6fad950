"""`atom verify` also fails for a fault that only the kernels which serve have."""

import pytest
import torch

from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.cpu.layout import StripLayout
from tests.support.cli import run
from tests.support.models import checkpoints, reference
from tests.support.models.quantization import save_pair

needs_integers = pytest.mark.skipif(native.runnable_isas() == ["portable"], reason="this CPU has no integer matmuls")


def spoil(monkeypatch, op, applies, change):
    """Changes the op's output, its first argument, in the calls that `applies` to."""
    sound = getattr(CpuKernels, op)

    def spoiled(self, out, *inputs):
        sound(self, out, *inputs)
        if applies(self, out, *inputs):
            self.call(lambda: change(out))

    monkeypatch.setattr(CpuKernels, op, spoiled)


def serving_fault(*arguments):
    report = run("verify", *arguments, "--json", status=1)
    assert max(report["errors"].values()) < report["tolerance"]
    assert report["first_difference"] == "serving"
    return report["serving"]["fault"]


@pytest.mark.parametrize("op", ["linear", "rms_norm", "rope", "attention", "moe"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_op_that_is_one_percent_off_in_16_bits_is_named(tiny, monkeypatch, op, dtype):
    spoil(monkeypatch, op, lambda _, out, *inputs: out.dtype == getattr(torch, dtype), lambda out: out.mul_(1.01))
    assert f"The op {op} is off" in serving_fault(tiny("mixtral"), "--dtype", dtype)


def test_a_fault_of_decode_steps_alone(tiny, monkeypatch):
    def is_16_bit_decode(kernels, out, *inputs):
        return len(out) == 1 and out.dtype == torch.bfloat16

    spoil(monkeypatch, "attention", is_16_bit_decode, lambda out: out[..., -1].zero_())
    assert "The op attention is off" in serving_fault(tiny("llama"))
    assert "only in float32" in run("verify", tiny("llama"), status=1)
    assert run("verify", tiny("llama"), "--dtype", "float32", "--json")["serving"] is None


def test_a_fault_of_decode_steps_in_every_dtype(tiny, monkeypatch):
    spoil(monkeypatch, "attention", lambda _, out, *inputs: len(out) == 1, lambda out: out.mul_(1.02))
    assert run("verify", tiny("llama"), "--json", status=1)["first_difference"] == "logits"


def test_a_fault_of_one_token_of_the_prompt(tiny, monkeypatch):
    def is_16_bit_prompt(kernels, out, *inputs):
        return len(out) > 32 and out.dtype == torch.bfloat16

    spoil(monkeypatch, "gated_mlp", is_16_bit_prompt, lambda out: out[-1].mul_(1.1))
    assert "at the worst" in serving_fault(tiny("llama"))


def test_a_fault_of_replays(tiny, monkeypatch):
    create = CpuKernels.__init__

    def forgetful(self, *arguments, **options):
        create(self, *arguments, **options)
        if self.rounds_activations:
            self.recorder.merged = lambda actions: []

    monkeypatch.setattr(CpuKernels, "__init__", forgetful)
    assert "replayed" in serving_fault(tiny("llama"))


@needs_integers
@pytest.mark.parametrize("source", ["stored", "on load", "Transformers back end"])
def test_integer_matmuls_that_are_two_percent_off(tiny, tmp_path, monkeypatch, source):
    if source == "stored":
        folder, _ = save_pair("llama", "compressed int4", tmp_path)
    else:
        folder = tiny("llama" if source == "on load" else "gpt2")
        monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    assert "linear on integers" in [op["op"] for op in run("verify", folder, "--json")["serving"]["ops"]]
    spoil(monkeypatch, "linear", lambda _, out, x, matrices: matrices[0].packed is not None, lambda out: out.mul_(1.02))
    assert "The op linear on integers is off" in serving_fault(folder)


@needs_integers
def test_a_wrong_repacking_of_experts(tiny, monkeypatch):
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    repack = StripLayout.repack

    def with_scales_reversed(self, matrix):
        is_experts = len(matrix.weight) == checkpoints.COMMON["intermediate_size"]
        repack(self, matrix._replace(scales=matrix.scales.flip(1)) if is_experts else matrix)

    monkeypatch.setattr(StripLayout, "repack", with_scales_reversed)
    assert "The op moe on integers is off" in serving_fault(tiny("mixtral"))


def test_an_overflow_of_float16_is_explained(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(1e5))
    assert "overflowed float16" in serving_fault(folder, "--dtype", "float16")
    assert run("verify", folder, "--dtype", "bfloat16", "--json")["matches"]


@pytest.mark.parametrize("quantize", ["", "int4"])
def test_routing_that_rounding_tips_is_no_fault(tiny, tmp_path, monkeypatch, quantize):
    def nearly_tie(tensors):
        for name in [name for name in tensors if name.endswith(".gate.weight")]:
            tensors[name][1] = tensors[name][0] + 0.01 * tensors[name][1]

    checkpoints.edit_tensors(folder := checkpoints.copy(tiny("qwen3-moe"), tmp_path), nearly_tie)
    monkeypatch.setenv("ATOM_QUANTIZE", quantize)
    assert run("verify", folder, "--json")["serving"]["fault"] is None


@pytest.mark.parametrize("name", ["gpt2", "olmoe"])
def test_quantizing_on_the_transformers_backend(tmp_path, monkeypatch, name):
    """Wide enough for its MLP to be rounded."""
    checkpoints.random_model(name, **({"n_inner": 544} if name == "gpt2" else {})).save_pretrained(tmp_path)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    assert run("verify", tmp_path, "--json")["quantization"]["median_error"] > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("model", [reference.REAL_MODEL, "sentence-transformers/all-MiniLM-L6-v2"])
def test_real_models_pass_in_four_bits(monkeypatch, model):
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    assert run("verify", model, "--json")["serving"]["fault"] is None
