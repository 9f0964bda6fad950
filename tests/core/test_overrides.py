import json

import pytest
import torch
import transformers

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.hosting.overrides import apply, overlay, values_of
from atom_core.hosting.source import Source, build_screened
from atom_core.layers.attention.rope import rope_parameters
from atom_core.standalone.pages import PagePool
from tests.support.models import checkpoints

_LINEAR = {"rope_type": "linear", "factor": 2.0}
_YARN = {"rope_type": "yarn", "factor": 4.0}


def test_what_a_host_drops_or_fills_in_does_not_count():
    stored = {"text_config": {"layer_types": ["a"], "hidden_size": 1}}
    host = {"text_config": {"hidden_size": 7, "depth": 2}}
    assert overlay(stored, host, host) == stored
    overridden = {"text_config": {"hidden_size": 7, "depth": 3}}
    assert overlay(stored, host, overridden) == {"text_config": {"layer_types": ["a"], "hidden_size": 1, "depth": 3}}


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 500.0, "rope_scaling": _LINEAR}, {"rope_parameters": {"rope_theta": 500.0, **_LINEAR}}]
)
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({"rope_parameters": _YARN}, ("yarn", 500.0)),
        ({"rope_scaling": _YARN}, ("yarn", 500.0)),
        ({"rope_theta": 900.0}, ("linear", 900.0)),
        ({"rope_parameters": {"rope_theta": 900.0}}, ("linear", 900.0)),
        ({"rope_scaling": {"type": "yarn"}}, ("yarn", 500.0)),
        ({"rope_scaling": None}, ("default", 500.0)),
    ],
)
def test_rope_overrides_in_either_spelling(stored, override, expected):
    parameters = rope_parameters(Config(overlay(stored, {}, override)))
    assert (parameters.text("rope_type"), parameters.number("rope_theta")) == expected


def test_an_override_that_is_renamed_or_deletes():
    before, after = (values_of(transformers.Qwen3MoeConfig(**given)) for given in ({"extra": 1}, {"num_experts": 8}))
    merged = overlay({"num_experts": 128, "extra": 1}, before, after)
    assert (merged["num_experts"], Config(merged).has("extra")) == (8, False)


def test_a_new_rope_type_takes_none_of_the_old_ones_settings():
    stored = {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "beta_fast": 9, **_YARN}}
    merged = apply(stored, {"rope_scaling": _LINEAR})["rope_parameters"]
    assert merged == {"rope_theta": 500.0, "partial_rotary_factor": 0.5, **_LINEAR}


def overridden(folder, overrides):
    """The model as an adapter builds and loads it."""
    source = Source(str(folder))
    hf_config = source.screen_config(lambda: transformers.AutoConfig.from_pretrained(folder))
    model = build_screened(Backbone(images=False), hf_config, torch.float32, overrides)
    source.load(model)
    return model


_STRETCH = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_HYBRID_ROPE = checkpoints.TINY["qwen3.5"].options["rope_parameters"]
_WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("name", "overrides", "meant"),
    [
        ("qwen3.5", {"rope_parameters": _STRETCH}, {"rope_parameters": _HYBRID_ROPE | _STRETCH}),
        ("qwen3.5", {"text_config": {"rope_scaling": _STRETCH}}, {"rope_parameters": _HYBRID_ROPE | _STRETCH}),
        ("qwen3.5", {"rope_theta": 90.0}, {"rope_parameters": _HYBRID_ROPE | {"rope_theta": 90.0}}),
        ("kimi-k2.5", {"routed_scaling_factor": 1.5}, {"routed_scaling_factor": 1.5}),
        ("llama", {"text_config": {"rms_norm_eps": 0.1}}, {"rms_norm_eps": 0.1}),
        ("minimax-m2", {"partial_rotary_factor": 0.25}, {"partial_rotary_factor": 0.25}),
        ("qwen2", _WINDOWS, _WINDOWS),
        ("glm-dsa", {"index_topk_freq": 4, "index_skip_topk_offset": 1}, {"indexer_types": ["full", *["shared"] * 2]}),
    ],
)
def test_an_override_gives_the_model_that_it_means(tiny, name, overrides, meant):
    stored = checkpoints.random_model(name)
    wanted = checkpoints.random_model(name, **meant)
    assert not wanted.load_state_dict(stored.state_dict(), strict=False).missing_keys
    tokens = checkpoints.prompt(60)
    with torch.inference_mode():
        expected = wanted(torch.tensor([tokens])).logits[0]
        assert not expected.allclose(stored(torch.tensor([tokens])).logits[0], atol=1e-2)

    model = overridden(tiny(name), overrides)
    (hidden,) = PagePool(model, pages=1, page_size=64).run([Chunk(tokens, 0, [0])])
    torch.testing.assert_close(model.logits(hidden), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("llama", {"rope_thetta": 90.0}, "rope_thetta.*no effect"),
        ("llama", {"sliding_window": 7}, "sliding_window.*no effect"),
        ("qwen2", {"sliding_window": 7}, "sliding_window.*no effect"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "factor.*no effect"),
        ("qwen3.5", {"text_config": {"index_topk": 4}}, "index_topk.*no effect"),
        ("deepseek-v4", {"rope_theta": 90.0}, "under compress or main"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(tiny, name, overrides, message):
    with pytest.raises(UnsupportedError, match=message):
        overridden(tiny(name), overrides)


def test_overrides_for_the_host_and_those_that_restate_the_file_pass(tiny):
    stored = json.loads((tiny("llama") / "config.json").read_text())
    model = overridden(tiny("llama"), stored | {"max_position_embeddings": 9000, "eos_token_id": 5})
    assert model.vocab_size == checkpoints.VOCABULARY
