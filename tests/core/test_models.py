"""Every architecture and RoPE type, as a tiny checkpoint, against transformers."""

import json
import logging
from pathlib import Path

import pytest
import torch
import transformers

from atom_core import CheckpointError, Runner, registry
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.layers.mlp import GatedMLP
from atom_core.standalone.pages import Chunk, PagePool
from tests import checkpoints, reference
from tests.checkpoints import TINY, prompt

TOKENS = prompt(90)
PAGES = [7, 3, 11, 0, 5, 9, 1, 2, 10, 4, 8, 6]
RELEASED = sorted((Path(__file__).parents[3] / "shared/configs").glob("*.json"))


def assert_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def in_chunks(model, size):
    pool = PagePool(model, pages=12, page_size=8)
    chunks = (Chunk(TOKENS[start : start + size], start, PAGES) for start in range(0, len(TOKENS), size))
    return torch.cat([model.logits(*pool.run([chunk])) for chunk in chunks])


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize("name", TINY)
def test_logits(tiny, monkeypatch, name, back_end):
    monkeypatch.setenv("ATOM_KERNELS", back_end)
    runner, expected = Runner(tiny(name), torch.float32), reference.logits(tiny(name), TOKENS)
    assert runner.model.context.kernels.name == back_end
    assert_logits(runner.logits(TOKENS), expected)
    for size in (13, 4, 1):
        assert_logits(in_chunks(runner.model, size), expected)


@pytest.mark.parametrize("name", TINY)
def test_prefix_hit_beside_a_fresh_request(tiny, name):
    model = Runner(tiny(name), torch.float32).model
    pool = PagePool(model, pages=20, page_size=8)
    pool.run([Chunk(TOKENS, 0, PAGES)])
    tail, fresh = prompt(19, seed=1), prompt(21, seed=2)
    hit, miss = pool.run([Chunk(tail, 40, [*PAGES[:5], 12, 13, 14]), Chunk(fresh, 0, [15, 16, 17])])
    assert_logits(model.logits(hit), reference.logits(tiny(name), TOKENS[:40] + tail)[40:])
    assert_logits(model.logits(miss), reference.logits(tiny(name), fresh))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_half_precision_errs_no_more_than_transformers(tiny, name, dtype):
    exact = reference.logits(tiny(name), TOKENS)
    theirs = (reference.logits(tiny(name), TOKENS, dtype) - exact).norm()
    assert 0 < (Runner(tiny(name), dtype).logits(TOKENS) - exact).norm() <= theirs


@pytest.mark.parametrize("name", [name for name in TINY if name.startswith("rope")])
def test_older_spelling_of_rope(tiny, tmp_path, name):
    folder = checkpoints.copy(tiny(name), tmp_path)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    checkpoints.edit_config(
        folder, ["rope_parameters"], rope_theta=theta, rope_scaling=scaling if len(scaling) > 1 else None
    )
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny(name), TOKENS))


def test_windows_without_layer_types(tiny, tmp_path):
    folder = checkpoints.copy(tiny("qwen2-mixed-windows"), tmp_path)
    checkpoints.edit_config(folder, ["layer_types"])
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny("qwen2-mixed-windows"), TOKENS))


def test_prompt_longer_than_a_step(tiny):
    runner = Runner(tiny("mistral"))
    runner.model.context.max_tokens = 32
    assert_logits(runner.logits(TOKENS), reference.logits(tiny("mistral"), TOKENS))
    prompts = [TOKENS, TOKENS[:3]]
    assert runner.generate(prompts, 6) == reference.greedy(tiny("mistral"), prompts, 6)


def test_recurring_steps_are_replayed_without_python(tiny):
    model, calls = Runner(tiny("qwen3")).model, []
    model.model.register_forward_hook(lambda *_: calls.append(None))
    assert_logits(in_chunks(model, 1), reference.logits(tiny("qwen3"), TOKENS))
    assert len(calls) == 2


def test_a_model_that_computes_in_torch_is_not_replayed(tiny, monkeypatch, caplog):
    forward = GatedMLP.forward
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: forward(self, x).clone())
    with caplog.at_level(logging.WARNING):
        assert_logits(in_chunks(Runner(tiny("llama")).model, 1), reference.logits(tiny("llama"), TOKENS))
    assert "cannot be replayed" in caplog.text


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        ([[]], ValueError, "at least one"),
        ([[1, 199]], ValueError, "199 is outside"),
        (["text"], TypeError, "token ids"),
    ],
)
def test_bad_prompts(tiny, prompts, error, message):
    with pytest.raises(error, match=message):
        Runner(tiny("llama")).generate(prompts, 1)


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_released_config_builds_or_is_refused_by_name(path):
    values = json.loads(path.read_text())
    name = values["architectures"][0]
    if name not in registry.architectures() or "quantization_config" in values:
        with pytest.raises(CheckpointError, match=f"{name}|weight format"):
            Backbone().build(Config(values), torch.bfloat16)
        return
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    ours = Backbone().build(Config(values), torch.bfloat16)
    assert all(parameter.is_meta for parameter in ours.parameters())
    assert sum(parameter.numel() for parameter in ours.parameters()) == theirs.num_parameters()
