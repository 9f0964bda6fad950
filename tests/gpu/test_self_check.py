import logging

import pytest
import torch

from atom_core.kernels import choice
from atom_core.kernels.checked.backend import CheckedKernels
from atom_core.kernels.records import Capacity
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.triton.backend import TritonKernels
from tests import checkpoints, reference
from tests.gpu.test_models import load, logits


class Suspect(TritonKernels):
    """Right where the tests do not spoil it, and quick without a GPU."""

    name = "suspect"


for _op in ReferenceKernels.__mro__[1].__abstractmethods__:
    setattr(Suspect, _op, getattr(ReferenceKernels, _op))


@pytest.fixture
def served(tiny, device, monkeypatch, caplog):
    def serve(name, backend=Suspect):
        kernels = CheckedKernels([backend(device, Capacity())], device, torch.float32)
        monkeypatch.setattr(choice, "choose_kernels", lambda *arguments: kernels)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            actual = logits(*load(tiny(name), device), ids := checkpoints.prompt(26))
        torch.testing.assert_close(actual, reference.logits(tiny(name), ids), atol=1e-4, rtol=0)
        return {key[0] for key, chosen in kernels.chosen.items() if chosen.name == "reference"}

    return serve


@pytest.mark.parametrize(
    ("name", "op"),
    [
        *(("gpt-oss", op) for op in ("linear", "rms_norm", "rope", "write_cache", "attention", "moe", "route")),
        *(("glm-dsa", op) for op in ("latent_attention", "indexer_topk", "layer_norm", "gated_activation")),
        *(("deepseek-v4", op) for op in ("shared_key_attention", "compress_tokens", "hc_pre", "hc_post")),
        *(("qwen3-next", op) for op in ("causal_conv", "delta_rule", "sigmoid_gate")),
    ],
)
def test_a_wrong_kernel_is_not_used(served, monkeypatch, caplog, name, op):
    right = getattr(Suspect, op)

    def wrong(self, out, *arguments):
        right(self, out, *arguments)
        out.mul_(1.01) if out.is_floating_point() else out.floor_divide_(2)

    monkeypatch.setattr(Suspect, op, wrong)
    assert served(name) == {op}
    assert f"not using suspect's {op}, which differs from its reference by" in caplog.text


def test_a_kernel_that_fails_is_not_used(served, monkeypatch, caplog):
    monkeypatch.setattr(Suspect, "rope", lambda *arguments: 1 / 0)
    assert served("llama") == {"rope"}
    assert "ZeroDivisionError" in caplog.text


def test_verdicts_are_kept_for_the_same_versions(served, monkeypatch, tmp_path):
    monkeypatch.setattr(Suspect, "rope", lambda *arguments: None)
    assert served("llama") == {"rope"}
    monkeypatch.setattr(Suspect, "rope", ReferenceKernels.rope)
    assert served("llama") == {"rope"}
    (file,) = (tmp_path / "cache/atom").iterdir()
    monkeypatch.setattr(Suspect, "describe", lambda self: "a newer version")
    assert served("llama") == set()
    monkeypatch.setattr(Suspect, "describe", TritonKernels.describe)
    file.write_text("[")
    assert served("llama") == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-next"])
def test_the_real_kernels_pass(served, name):
    assert served(name, TritonKernels) == set()
