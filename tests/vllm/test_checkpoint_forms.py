"""Checkpoints in the forms that transformers and trainers save them in."""

import pytest
import transformers

from atom_core import CheckpointError
from atom_core.errors import UnsupportedError
from tests.support.marks import slow_except
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY
from tests.support.vllm.engines import PROMPTS, engine, generate, tokens_of

# vLLM takes long to import each model that sees, and other tests serve those from the same files.
_WITHOUT_IMAGES = [name for name in ONE_OF_EACH_FAMILY if name not in checkpoints.SEEING]


def assert_serves(folder, original, **options):
    with engine(folder, skip_tokenizer_init=True, **options) as llm:
        assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=8)) == reference.greedy(original, PROMPTS, 8)


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(["deepseek-v4", "deepseek-v32", "minimax-m3"], _WITHOUT_IMAGES))
def test_vllm_reads_each_config_as_transformers_saves_it(tiny, name):
    from vllm import EngineArgs

    from atom_vllm import checkpoint

    arguments = EngineArgs(str(tiny(name)), skip_tokenizer_init=True, language_model_only=True, max_model_len=256)
    config = arguments.create_engine_config()
    assert (
        checkpoint.planned(config).num_layers == reference.load(tiny(name)).config.get_text_config().num_hidden_layers
    )


def test_an_override_by_a_function_is_checked_too(tiny):
    from vllm import EngineArgs

    def override(key):
        def change(config):
            setattr(config, key, 0.25)
            return config

        return EngineArgs(str(tiny("llama")), skip_tokenizer_init=True, hf_overrides=change).create_engine_config()

    assert override("rms_norm_eps").model_config.hf_config.rms_norm_eps == 0.25
    with pytest.raises(UnsupportedError, match="override of rms_norm_epsilon"):
        override("rms_norm_epsilon")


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
def test_the_advice_for_a_lost_vision_encoder_works(tiny, tmp_path, name):
    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.drop_vision_encoder(folder)
    with pytest.raises(CheckpointError, match="--language-model-only"):
        assert_serves(folder, tiny(name))
    assert_serves(folder, tiny(name), language_model_only=True)
