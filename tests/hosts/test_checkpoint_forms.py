"""Checkpoints in the forms that transformers and trainers save them in."""

import pytest
import transformers

from atom_core import CheckpointError
from tests.support.hosts import HOST, host
from tests.support.hosts.answers import (
    PROMPTS,
    assert_tokens,
)
from tests.support.marks import slow_except
from tests.support.models import (
    checkpoints,
    images,
)
from tests.support.processes import run_python


def save_the_language_model(name, source, folder):
    if HOST == "sglang":
        # In a process of its own, since SGLang registers its config classes with transformers.
        load = f"transformers.AutoModelForCausalLM.from_pretrained({str(source)!r})"
        run_python(f"import transformers; {load}.save_pretrained({str(folder)!r})")
        return
    whole = checkpoints.random_model(name)
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model = whole.model.language_model
    text.lm_head = whole.lm_head
    text.save_pretrained(folder)


@pytest.mark.every_version_on("sglang")
@pytest.mark.parametrize("name", slow_except(["qwen3.5"], ["qwen3.5", "qwen3.5-moe"]))
def test_the_language_model_alone(tiny, tmp_path, name):
    save_the_language_model(name, tiny(name), tmp_path)
    with host.engine(tmp_path) as llm:
        assert_tokens(llm, tiny(name), PROMPTS, 8)


def test_a_base_model_in_shards_with_no_index(tiny, tmp_path):
    checkpoints.random_model("llama-tied-biased").base_model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    with host.engine(tmp_path) as llm:
        assert_tokens(llm, tiny("llama-tied-biased"), PROMPTS, 8)


@pytest.mark.every_version_on("sglang")
@pytest.mark.slow_on("vllm")
@pytest.mark.parametrize("name", slow_except(["qwen3.5"], ["qwen3.5", "kimi-k2.5"]))
def test_the_advice_for_a_lost_vision_encoder_works(tiny, tmp_path, name):
    checkpoints.drop_vision_encoder(folder := checkpoints.copy(tiny(name), tmp_path))
    with pytest.raises(CheckpointError, match=r"ATOM .*--language-model-only"), host.engine(folder):
        pass
    with host.engine(folder, language_model_only=True) as llm:
        if HOST == "sglang":  # vLLM takes no image without a tokenizer
            with pytest.raises(ValueError, match="ATOM is serving this model without images"):
                llm.native.generate(input_ids=PROMPTS[1], image_data=images.url(images.PICTURES[0]))
        assert_tokens(llm, tiny(name), PROMPTS, 8)
