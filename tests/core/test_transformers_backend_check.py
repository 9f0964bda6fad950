"""The Transformers back end follows what a model really does, and its check at load refuses each kind of wrong swap."""

import json
import math

import pytest
import torch
import transformers
from transformers import masking_utils

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.transformers_backend.swaps import SwappedModel
from atom_core.transformers_backend.widened import in_float32
from tests.support.core.transformers_backend import assert_like_transformers
from tests.support.models import checkpoints, reference

MODELS = transformers.models


def forced(folder, dtype=torch.bfloat16):
    model = Backbone(on_transformers=True).build(Config.read(folder), dtype)
    plan_load(model, folder).bind(model.context.device)
    return model


def save(folder, family, **options):
    config = getattr(transformers, f"{family}Config")(**checkpoints.COMMON | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("quantize", ["", "int4"])
@pytest.mark.parametrize(
    ("name", "op", "swap"),
    [
        ("gpt2", "linear", "linear layers"),
        ("olmoe", "rms_norm", "norms"),
        ("ernie-moe", "gated_mlp", "MLPs"),
        ("olmoe", "moe", "experts"),
        ("gpt2", "attention", "attention and positions"),
    ],
)
def test_an_op_that_is_one_percent_off_is_named_in_bfloat16(tiny, monkeypatch, name, op, swap, quantize):
    sound = getattr(CpuKernels, op)

    def spoiled(self, out, *inputs):
        sound(self, out, *inputs)
        self.call(lambda: out.mul_(1.01))

    monkeypatch.setattr(CpuKernels, op, spoiled)
    monkeypatch.setenv("ATOM_QUANTIZE", quantize)
    with pytest.raises(CheckpointError, match=f"with ATOM's {swap} it differs"):
        Runner(tiny(name), torch.bfloat16)


def test_an_attention_module_that_only_looks_like_llamas(tiny):
    """A hook on one of its projections would be passed by."""

    def halve_values(module, inputs, output):
        return output / 2 if getattr(module, "out_features", None) == 32 else None

    with (
        torch.nn.modules.module.register_module_forward_hook(halve_values),
        pytest.raises(CheckpointError, match="with ATOM's attention modules it differs"),
    ):
        Runner(tiny("gemma"), torch.bfloat16)


def test_logits_that_lose_their_scale(tiny, monkeypatch):
    monkeypatch.setattr(SwappedModel, "logits", lambda self, hidden: self._model.lm_head(hidden))
    with pytest.raises(CheckpointError, match="with ATOM's output layer it differs"):
        Runner(tiny("cohere2"), torch.bfloat16)


def test_a_model_whose_own_positions_start_elsewhere(tmp_path):
    with pytest.raises(CheckpointError, match="with ATOM's attention and positions it differs"):
        Runner(save(tmp_path, "Roberta", is_decoder=True, pad_token_id=1), torch.bfloat16)


def test_counted_positions_that_only_a_long_prompt_would_show(tmp_path):
    kinds = ["full_attention"] * 3
    checkpoints.random_model("llama4", layer_types=kinds, floor_scale=8192).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"counts positions for itself\. Leave out --model-impl"):
        forced(tmp_path)
    assert Runner(tmp_path).generate([[1, 2]], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"position_bias": 0.0}, "the keyword position_bias"), ({"is_causal": False}, "not causal")],
)
def test_a_keyword_that_attention_would_drop(tiny, monkeypatch, options, message):
    layer = MODELS.gemma.modeling_gemma.GemmaDecoderLayer
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args, **kwargs: forward(*args, **kwargs | options))
    with pytest.raises(CheckpointError, match=message):
        Runner(tiny("gemma"))


@pytest.mark.parametrize("name", ["gemma", "gpt2", "olmoe"])
def test_a_window_that_the_model_ignores(tmp_path, name):
    """OLMoE even passes it to its attention. It is longer than the check's prompt."""
    checkpoints.random_model(name, sliding_window=20).save_pretrained(tmp_path)
    model = Runner(tmp_path, torch.float32).model
    assert [spec.window for spec in model.cache_specs.values()] == [None, None]
    assert_like_transformers(model, tmp_path)


def test_a_window_beyond_the_checks_prompt(tmp_path):
    checkpoints.random_model("cohere2", sliding_window=20).save_pretrained(tmp_path)
    model = Runner(tmp_path, torch.float32).model
    assert [spec.window for spec in model.cache_specs.values()] == [20, None]
    assert_like_transformers(model, tmp_path)


@pytest.mark.parametrize(
    "rule",
    [
        lambda batch, head, query, key: (key <= query) & (key // 8192 == query // 8192),
        lambda batch, head, query, key: (key <= query) & ((query - key < 4096) | (key < 4)),
    ],
    ids=["chunks", "a window with its first tokens"],
)
def test_a_mask_of_another_kind_far_beyond_the_checks_prompt(tiny, monkeypatch, rule):
    monkeypatch.setattr(masking_utils, "causal_mask_function", rule)
    with pytest.raises(CheckpointError, match="neither causal nor a causal sliding window"):
        Runner(tiny("gemma"))


def test_a_padding_token_is_a_token_like_any(tmp_path):
    checkpoints.random_model("gpt2", pad_token_id=checkpoints.prompt(40)[0]).save_pretrained(tmp_path)
    assert_like_transformers(Runner(tmp_path, torch.float32).model, tmp_path)


def test_an_infinity_as_transformers_saves_it(tmp_path):
    save(tmp_path, "GraniteMoeHybrid", layer_types=["attention"] * 2, num_local_experts=0, mamba_n_heads=4)
    assert "__float__" in json.dumps(Config.read(tmp_path).values)
    assert_like_transformers(forced(tmp_path, torch.float32), tmp_path)


def test_a_damaged_weight_is_blamed(tiny, tmp_path):
    folder = checkpoints.copy(tiny("gemma"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    with pytest.raises(CheckpointError, match=r"a weight is damaged\. Download"):
        Runner(folder)


@pytest.mark.parametrize("name", ["gpt2", "olmoe", "gpt-oss"])
@torch.no_grad()
def test_a_widened_model_is_its_float32_copy(name):
    model = checkpoints.random_model(name).bfloat16()
    model.set_experts_implementation("eager")
    ids = torch.tensor([checkpoints.prompt(9)])
    with in_float32(model):
        widened = model(ids).logits
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(widened, model.float()(ids).logits)


def test_sinks_in_bfloat16(tiny):
    assert forced(tiny("gpt-oss")).on_transformers


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["", "int4"])
@pytest.mark.parametrize("name", [reference.REAL_WITHOUT_ROW, reference.REAL_MODEL])
def test_real_models_pass_in_bfloat16(monkeypatch, name, quantize):
    monkeypatch.setenv("ATOM_QUANTIZE", quantize)
    assert forced(locate(name)).on_transformers
