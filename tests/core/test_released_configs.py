"""Released models build at their full size, on the meta device.

The tests of shapes run everywhere. Those of the makers' own files need RELEASED_CONFIGS to name a folder, somewhere
below which each config.json lies as OWNER--MODEL.json. Once that is set, a missing file fails.
"""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from tests.support.models import released

FILES = [
    "MiniMaxAI--MiniMax-M2.5",
    "Qwen--Qwen3-0.6B",
    "Qwen--Qwen3-30B-A3B",
    "Qwen--Qwen3-30B-A3B-FP8",
    "Qwen--Qwen3-32B-FP8",
    "Qwen--Qwen3-Next-80B-A3B-Thinking",
    "Qwen--Qwen3-VL-2B-Instruct",
    "Qwen--Qwen3-VL-30B-A3B-Instruct",
    "Qwen--Qwen3.5-27B",
    "Qwen--Qwen3.5-35B-A3B",
    "deepseek-ai--DeepSeek-V3",
    "deepseek-ai--DeepSeek-V3.2",
    "deepseek-ai--DeepSeek-V4-Flash",
    "meta-llama--Meta-Llama-3.1-8B",
    "mistralai--Mixtral-8x7B-v0.1",
    "moonshotai--Kimi-K2-Instruct",
    "moonshotai--Kimi-K2.5",
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "nvidia--Qwen3.5-122B-A10B-NVFP4",
    "openai--gpt-oss-20b",
    "zai-org--GLM-5",
    "zai-org--GLM-5.2-FP8",
]
BILLIONS = {"google--gemma-4-26B-A4B": 25.2, "MiniMaxAI--MiniMax-M3": 426, "moonshotai--Kimi-K3": 2780}
FILE_BILLIONS = BILLIONS | {"nvidia--Llama-3_3-Nemotron-Super-49B-v1": 49.9}
FOLDER = os.environ.get("RELEASED_CONFIGS")
needs_files = pytest.mark.skipif(not FOLDER, reason="RELEASED_CONFIGS=FOLDER also tests the released files themselves")


def read(name):
    paths = sorted(Path(FOLDER).rglob(f"{name}.json"))
    assert paths, f"RELEASED_CONFIGS names {FOLDER}, which has no {name}.json."
    return json.loads(paths[0].read_text())


def assert_as_large_as_transformers(values):
    ours = Backbone().build(Config(values), torch.bfloat16)
    their_class = getattr(transformers, values["architectures"][0].replace("KimiK25", "Kimi_K25"))
    their_values = json.loads(json.dumps({key: values[key] for key in values if key != "model_type"}))
    with torch.device("meta"):
        theirs = their_class(their_class.config_class(**their_values))
    assert all(parameter.is_meta for parameter in ours.parameters())
    # transformers keeps the router's correction bias, and the table of hashed experts, in buffers.
    counted = [parameter for key, parameter in ours.named_parameters() if not key.endswith(("correction_bias", ".ids"))]
    assert sum(parameter.numel() for parameter in counted) == theirs.num_parameters()


def assert_billions(values, billions):
    model = Backbone().build(Config(values), torch.bfloat16)
    assert model.num_parameters / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize("name", released.SHAPES)
def test_a_released_shape_has_transformers_parameters(name):
    assert_as_large_as_transformers(released.SHAPES[name])


@pytest.mark.parametrize("name", BILLIONS)
def test_the_released_shape_of_a_language_model_has_its_size(name):
    assert_billions(released.LANGUAGE_MODELS[name], BILLIONS[name])


@needs_files
@pytest.mark.parametrize("name", FILES)
def test_a_released_file_has_transformers_parameters(name):
    assert_as_large_as_transformers(read(name))


@needs_files
@pytest.mark.parametrize("name", FILE_BILLIONS)
def test_the_released_file_of_a_language_model_has_its_size(name):
    assert_billions(read(name), FILE_BILLIONS[name])
