"""Decoders that have no row, on the Transformers back end, against transformers."""

import pytest
import torch
import transformers

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import bind_random, plan_load
from atom_core.errors import UnsupportedError
from atom_core.parallel.groups import Groups
from tests.support.cli import run
from tests.support.core.transformers_backend import TOKENS, assert_like_transformers
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import WITHOUT_ROW
from tests.support.models.faults import FAULTS


@pytest.mark.parametrize("name", WITHOUT_ROW)
def test_like_transformers(tiny, name):
    model = Runner(tiny(name), torch.float32).model
    assert type(model).__name__ == "TransformersModel"
    assert_like_transformers(model, tiny(name))


@pytest.mark.parametrize("name", ["llama-tied-biased", "gemma2", "gpt-oss", "deepseek-v3"])
def test_forced_on_a_family_that_has_a_row(tiny, name):
    model = Backbone(on_transformers=True).build(Config.read(tiny(name)), torch.float32)
    plan_load(model, tiny(name)).bind(model.context.device)
    assert type(model).__name__ == "TransformersModel"
    assert_like_transformers(model, tiny(name))


@pytest.mark.parametrize("name", ["gpt2", "olmoe"])
def test_no_matmul_is_left_to_torch(tiny, name):
    runner = Runner(tiny(name), torch.bfloat16)
    with torch.profiler.profile() as profile:
        runner.logits(TOKENS)
    matmuls = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    # But for an MoE's routers, one in each layer.
    assert len(matmuls) == (2 if name == "olmoe" else 0)


def test_every_op_of_a_short_step_is_replayed(tiny, caplog):
    folder = tiny("llama-tied-biased")
    model = Backbone(on_transformers=True).build(Config.read(folder), torch.float32)
    plan_load(model, folder).bind(model.context.device)
    assert_like_transformers(model, folder)
    assert "cannot be replayed" not in caplog.text


def torch_rotates(folder):
    runner = Runner(folder, torch.float32)
    with torch.profiler.profile() as profile:
        runner.logits(TOKENS)
    return any(event.name == "aten::neg" for event in profile.events())


@pytest.mark.parametrize("name", ["gemma", "glm4", "ernie-moe"])
def test_attention_with_llamas_code_is_one_op(tiny, name):
    """Their RoPE pairs halves, neighbours in a part of each head, and neighbours."""
    assert not torch_rotates(tiny(name))


def test_a_rope_of_another_kind_is_left_to_the_model(tiny, monkeypatch):
    gemma = transformers.models.gemma.modeling_gemma
    rotate_half = gemma.rotate_half
    monkeypatch.setattr(gemma, "rotate_half", lambda x: -rotate_half(x))
    assert torch_rotates(tiny("gemma"))


def test_the_commands_and_random_weights(tiny):
    assert "Transformers back end" in run("inspect", tiny("gpt2"))
    assert run("inspect", tiny("gpt2"), "--json")["parameters"] == reference.load(tiny("gpt2")).num_parameters()
    assert "ATOM matches transformers" in run("verify", tiny("gpt2"))
    model = Backbone().build(Config.read(tiny("gpt2")), torch.float32)
    bind_random(model, model.context.device, torch.float32)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("Bloom", {}, "does not use transformers' attention interface"),
        ("Mamba", {}, "does not use transformers' attention interface"),
        ("Lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the kind conv"),
        ("Cohere", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(tmp_path, family, options, message):
    config = getattr(transformers, f"{family}Config")(**checkpoints.COMMON | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=f"{family}ForCausalLM.*{message}"):
        Backbone(on_transformers=True).build(Config.read(tmp_path), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_mixes_tokens_outside_attention_is_caught(tiny, monkeypatch, dtype):
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(CheckpointError, match="attention and positions it differs"):
        Runner(tiny("gpt2"), dtype)


@pytest.mark.parametrize("fault", ["missing tensor", "misshapen tensor", "extra layer"])
def test_weights_that_do_not_fit_are_named(tiny, tmp_path, fault):
    damage, message = FAULTS[fault]
    damage(folder := checkpoints.copy(tiny("cohere2" if fault != "extra layer" else "gemma"), tmp_path))
    with pytest.raises(CheckpointError, match=message.partition(" has shape")[0]):
        Runner(folder)


def test_limits(tiny):
    with pytest.raises(UnsupportedError, match="only on one rank"):
        Backbone(groups=Groups.planned(tp=2)).build(Config.read(tiny("gpt2")), torch.float32)
    with pytest.raises(ValueError, match="512 tokens"):
        Runner(tiny("gpt2")).logits([1] * 513)
