import pytest
import transformers

from atom_core.checkpoint.config import Config
from atom_core.hosting.overrides import overlay, values_of
from atom_core.layers.rope import rope_parameters

_LINEAR, _YARN = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}


def test_what_a_host_drops_or_fills_in_does_not_count():
    stored, host = {"text_config": {"layer_types": ["a"], "width": 1}}, {"text_config": {"width": 7, "depth": 2}}
    assert overlay(stored, host, host) == stored
    overridden = {"text_config": {"width": 7, "depth": 3}}
    assert overlay(stored, host, overridden) == {"text_config": {"layer_types": ["a"], "width": 1, "depth": 3}}


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 500.0, "rope_scaling": _LINEAR}, {"rope_parameters": {"rope_theta": 500.0, **_LINEAR}}]
)
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({"rope_parameters": _YARN}, ("yarn", 500.0)),
        ({"rope_scaling": _YARN}, ("yarn", 500.0)),
        ({"rope_theta": 900.0}, ("linear", 900.0)),
    ],
)
def test_rope_overrides_in_either_spelling(stored, override, expected):
    parameters = rope_parameters(Config(overlay(stored, {}, override)))
    assert (parameters.text("rope_type"), parameters.number("rope_theta")) == expected


def test_an_override_that_is_renamed_or_deletes():
    before, after = (values_of(transformers.Qwen3MoeConfig(**given)) for given in ({"extra": 1}, {"num_experts": 8}))
    merged = overlay({"num_experts": 128, "extra": 1}, before, after)
    assert (merged["num_experts"], "extra" in merged) == (8, False)
