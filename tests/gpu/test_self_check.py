import logging

import pytest
import torch

from atom_core.decoding.batches import Chunk
from atom_core.kernels import choice
from atom_core.kernels.arguments import Capacity
from atom_core.kernels.checked.backend import CheckedKernels
from atom_core.kernels.checked.tuner import Tuner
from atom_core.kernels.interface import Kernels
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.tuning import Candidate
from tests.support.gpu.models import TRACED, load, logits
from tests.support.models import checkpoints, reference


class Suspect(TritonKernels):
    """Right where the tests do not spoil it, and quick without a GPU."""

    name = "suspect"

    def variants(self):
        return ()


for _op in (*Kernels.__abstractmethods__, "rope_and_cache", "rope_and_cache_latents"):
    setattr(Suspect, _op, getattr(ReferenceKernels, _op))
Suspect.record_op = Candidate.record_op


@pytest.fixture
def served(tiny, device, monkeypatch, caplog):
    def serve(name, backend=Suspect):
        kernels = CheckedKernels([backend(device, Capacity())], device, torch.float32)
        monkeypatch.setattr(choice, "choose_kernels", lambda *arguments: kernels)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            actual = logits(*load(tiny(name), device), ids := checkpoints.prompt(26))
        torch.testing.assert_close(actual, reference.logits(tiny(name), ids), atol=1e-4, rtol=0)
        return {key[0] for key, chosen in kernels.chosen.items() if chosen.decode.name == "reference"}

    return serve


@pytest.mark.parametrize(
    ("name", "op"),
    [
        *(("gpt-oss", op) for op in ("linear", "rope_and_cache", "attention", "moe", "route")),
        *(("glm-dsa", op) for op in ("rms_norm", "rope", "write_cache", "latent_attention")),
        *(("glm-dsa", op) for op in ("indexer_topk", "layer_norm", "gated_activation")),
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


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v4", "qwen3-next", "gemma3", "granite"])
@torch.inference_mode()
def test_a_size_that_recurs_is_replayed_with_its_choices_bound(tiny, device, monkeypatch, name):
    kernels = CheckedKernels([Suspect(device, Capacity())], device, torch.float32)
    monkeypatch.setattr(choice, "choose_kernels", lambda *arguments: kernels)
    model, pool = load(tiny(name), device)
    ids = checkpoints.prompt(15)
    hidden = []
    with monkeypatch.context() as patch:
        for start in range(0, len(ids), 3):
            if start > 3:
                patch.setattr(kernels, "run", None)
            hidden.append(pool.run([Chunk(ids[start : start + 3], start, [3, 1])])[0].clone())
    actual = model.logits(torch.cat(hidden)).cpu()
    torch.testing.assert_close(actual, reference.logits(tiny(name), ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in TRACED)])
def test_recorded_launches_serve_every_mix_of_their_size(tiny, device, monkeypatch, name):
    kernels = CheckedKernels([TritonKernels(device, Capacity(64, 4, 128))], device, torch.float32)
    monkeypatch.setattr(choice, "choose_kernels", lambda *arguments: kernels)
    monkeypatch.setattr(Tuner, "_is_right", lambda *arguments: True)
    model, pool = load(tiny(name), device)
    ids = checkpoints.prompt(18)
    expected = reference.logits(tiny(name), ids)
    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "launch", lambda *arguments: None)
        for _ in range(2):
            pool.run([Chunk([0] * 6, 0, [page]) for page in (7, 8, 9)])
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "run", None)
        hidden = pool.run([Chunk(ids[:17], 0, [3, 1, 2]), Chunk(ids[:1], 0, [4])])
    torch.testing.assert_close(model.logits(hidden[0]).cpu(), expected[:17], atol=1e-4, rtol=0)
    # As many tokens, but in a step of decode, and in a plan that has grown.
    hidden = pool.run([Chunk(ids[17:], 17, [3, 1, 2]), *[Chunk(ids[:1], 0, [5])] * 17])
    torch.testing.assert_close(model.logits(hidden[0]).cpu(), expected[17:], atol=1e-4, rtol=0)


def test_a_kernel_that_fails_is_not_used(served, monkeypatch, caplog):
    monkeypatch.setattr(Suspect, "rope_and_cache", lambda *arguments: 1 / 0)
    assert served("llama") == {"rope_and_cache"}
    assert "ZeroDivisionError" in caplog.text


def test_verdicts_are_kept_for_the_same_versions(served, monkeypatch, tmp_path):
    monkeypatch.setattr(Suspect, "rope_and_cache", lambda *arguments: None)
    assert served("llama") == {"rope_and_cache"}
    monkeypatch.setattr(Suspect, "rope_and_cache", ReferenceKernels.rope_and_cache)
    assert served("llama") == {"rope_and_cache"}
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
