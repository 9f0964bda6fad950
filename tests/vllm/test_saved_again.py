"""Checkpoints in the forms that transformers and trainers save them in."""

import pytest
import transformers

from atom_core import CheckpointError
from tests import checkpoints, reference
from tests.vllm.engines import engine, generate, tokens_of
from tests.vllm.test_tiny_models import PROMPTS


def assert_serves(folder, original, **options):
    with engine(folder, skip_tokenizer_init=True, **options) as llm:
        assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=8)) == reference.greedy(original, PROMPTS, 8)


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)])
def test_the_language_model_alone(tiny, tmp_path, name):
    whole = checkpoints.random_model(name)
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model = whole.model.language_model
    text.lm_head = whole.lm_head
    text.save_pretrained(tmp_path)
    assert_serves(tmp_path, tiny(name))


def test_a_base_model_in_shards_with_no_index(tiny, tmp_path):
    checkpoints.random_model("llama-tied-biased").base_model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_serves(tmp_path, tiny("llama-tied-biased"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "kimi-k2.5"])
def test_the_advice_for_a_lost_tower_works(tiny, tmp_path, name):
    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.drop_tower(folder)
    with pytest.raises(CheckpointError, match="--language-model-only"):
        assert_serves(folder, tiny(name))
    assert_serves(folder, tiny(name), language_model_only=True)
