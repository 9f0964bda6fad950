"""Whole models whose quantized weights are repacked, and whose activations are rounded to 8 bits."""

import subprocess
import sys

import pytest
import torch

from atom_core import Runner, machine
from atom_core.hosting import startup
from atom_core.kernels.cpu import native
from tests.support.core.logits import (
    TOKENS,
    assert_near,
    median_error,
    without_choices,
)
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY
from tests.support.models.quantization import FORMATS, save_pair

pytestmark = pytest.mark.skipif(native.runnable_isas() == ["portable"], reason="this CPU has no integer matmuls")


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_every_family_stays_near_its_exact_self(tmp_path, monkeypatch, name):
    checkpoints.random_model(name, **without_choices(name)).save_pretrained(tmp_path)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    assert_near(Runner(tmp_path, torch.float16), Runner(tmp_path, torch.float32).logits(TOKENS))


@pytest.mark.parametrize("weight_format", [name for name in FORMATS if "fp8" not in name and name != "mxfp4"])
def test_every_format_stays_near_its_dequantized_copy(tmp_path, weight_format):
    quantized, dequantized = save_pair("deepseek-v3", weight_format, tmp_path, **without_choices("deepseek-v3"))
    assert_near(Runner(quantized, torch.float16), reference.logits(dequantized, TOKENS))


def test_the_setting_keeps_activations_exact(tiny, monkeypatch):
    monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    exact = Runner(tiny("llama"), torch.float32).logits(TOKENS)
    rounded = median_error(Runner(tiny("llama"), torch.float16).logits(TOKENS), exact)
    monkeypatch.setenv("ATOM_EXACT_ACTIVATIONS", "1")
    assert median_error(Runner(tiny("llama"), torch.float16).logits(TOKENS), exact) < rounded / 4


@pytest.mark.parametrize("variable", ["ATOM_QUANTIZE=int8", "ATOM_HUGE_PAGES=1"])
def test_copies_of_weights_are_not_set_aside_again_when_the_cache_is_sized(tiny, monkeypatch, variable):
    """The system has already taken them from what is available, which it has not done for mapped ones."""

    def cache_bytes(model):
        memory = machine.Memory(total=10 * model.weight_bytes, available=int(0.9 * model.weight_bytes))
        with monkeypatch.context() as patch:
            patch.setattr(machine, "usable_memory", lambda: memory)
            return startup.cache_bytes(model, longest=16, requests=1, page_size=16, exact=None, fraction=None)

    with pytest.raises(MemoryError, match="No memory is left"):
        cache_bytes(Runner(tiny("llama"), torch.bfloat16).model)
    monkeypatch.setenv(*variable.split("="))
    assert cache_bytes(Runner(tiny("llama"), torch.bfloat16).model) > 0


@pytest.mark.parametrize("on_load", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["stored", "on load"])
def test_repacked_weights_are_resident_once(tmp_path, monkeypatch, on_load):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 2048}
    quantized, dequantized = save_pair("deepseek-v3", "quark mxfp4", tmp_path, **sizes)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4" if on_load else "")
    script = f"""
import psutil, torch
from atom_core import Runner

def run():
    runner = Runner({str(dequantized if on_load else quantized)!r}, torch.bfloat16)
    runner.generate([list(range(40))], 3)
    return runner

first = run()  # so that the code itself is resident
before = psutil.Process().memory_info().rss
second = run()
print(psutil.Process().memory_info().rss - before, second.model.weight_bytes)
"""
    resident, stored = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert 0.8 * stored < resident < 1.15 * stored
