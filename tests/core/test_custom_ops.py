"""Ops that a family brings with it, and what a model asks of its back end."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch

from atom_core import models
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.models.kimi_linear.ops import mix_residuals
from tests.support.models import checkpoints


@pytest.fixture
def kernels():
    return CpuKernels(torch.device("cpu"))


@pytest.mark.parametrize(
    "path", sorted(Path(models.__file__).parent.glob("*/ops.py")), ids=lambda path: path.parent.name
)
def test_every_familys_ops_are_compiled(path):
    module = importlib.import_module(f"atom_core.models.{path.parent.name}.ops")
    functions = inspect.getmembers(module, inspect.isfunction)
    ops = [name for name, op in functions if op.__module__ == module.__name__ and not name.startswith("_")]
    assert ops
    assert [op for op in ops if not native.library("portable").has(f"custom_{op}")] == []


def test_an_op_that_is_not_compiled_warns_and_is_replayed_whatever_its_name(kernels, caplog):
    def gelu(x):
        x.mul_(2)

    x = torch.ones(1, 4)
    kernels.recorder.record(lambda: kernels.custom(gelu, x))()
    assert x.tolist() == [[4.0] * 4]
    assert "slow reference for gelu" in caplog.text


def test_arguments_may_be_named(kernels):
    residuals = torch.randn(2, 3, 8, generator=torch.manual_seed(0))
    actual, expected = torch.empty(2, 2, 8)
    kernels.custom(mix_residuals, actual, residuals, epsilon=1e-5, query=torch.ones(8))
    mix_residuals(expected, residuals, torch.ones(8), 1e-5)
    torch.testing.assert_close(actual, expected)


def test_a_function_that_disagrees_with_the_header_is_named(kernels):
    def mix_residuals(out):
        out.zero_()

    with pytest.raises(TypeError, match="atom_custom_mix_residuals 4 arguments, but it got 1"):
        kernels.custom(mix_residuals, torch.ones(1, 4))


@pytest.mark.parametrize("name", checkpoints.TINY)
def test_a_model_that_the_gpu_tests_leave_out_asks_for_what_gpus_lack(tiny, name):
    model = Backbone(device=None, images=False).build(Config.read(tiny(name)), torch.float32)
    assert bool(model.context.needs) == (name in checkpoints.CPU_ONLY)
