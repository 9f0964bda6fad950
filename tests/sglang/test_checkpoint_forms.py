"""Checkpoints in the forms that transformers and trainers save them in."""

import pytest

from atom_core import CheckpointError
from atom_core.checkpoint.config import Config
from tests.support.marks import slow_except
from tests.support.models import checkpoints, images, reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY
from tests.support.processes import run_python
from tests.support.sglang.engines import PROMPTS, engine, generate, tokens_of


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(["deepseek-v4", "gemma4", "minimax-m3"], ONE_OF_EACH_FAMILY))
def test_sglang_reads_each_config_as_transformers_saves_it(tiny, tmp_path, name):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    folder = checkpoints.copy(tiny(name), tmp_path)
    if name == "minimax-m3":  # as releases newer than SGLang's own spell it
        checkpoints.edit_config(folder, layer_types=["full_attention", *["indexed_attention"] * 2])
    arguments = ServerArgs(model_path=str(folder), language_model_only=name in checkpoints.SEEING)
    arguments.resolve_once()
    stored = Config.read(folder).language_model
    assert ModelConfig.from_server_args(arguments).vocab_size == stored.integer("vocab_size")


@pytest.mark.every_version
@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)])
def test_a_hybrid_that_was_saved_again_without_its_vision_encoder(tiny, tmp_path, name):
    # In a process of its own, since SGLang registers its config classes with transformers.
    load = f"transformers.AutoModelForCausalLM.from_pretrained({str(tiny(name))!r})"
    run_python(f"import transformers; {load}.save_pretrained({str(tmp_path)!r})")
    with engine(tmp_path) as llm:
        assert tokens_of(generate(llm, PROMPTS, 8)) == reference.greedy(tiny(name), PROMPTS, 8)


def test_a_base_model_in_shards_with_no_index(tiny, tmp_path):
    checkpoints.random_model("llama-tied-biased").base_model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    with engine(tmp_path) as llm:
        assert tokens_of(generate(llm, PROMPTS, 8)) == reference.greedy(tiny("llama-tied-biased"), PROMPTS, 8)


@pytest.mark.every_version
@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("kimi-k2.5", marks=pytest.mark.slow)])
def test_the_advice_for_a_lost_vision_encoder_works(tiny, tmp_path, name):
    checkpoints.drop_vision_encoder(folder := checkpoints.copy(tiny(name), tmp_path))
    with pytest.raises(CheckpointError, match=r"ATOM .*--language-model-only"), engine(folder):
        pass
    with engine(folder, language_model_only=True) as llm:
        with pytest.raises(ValueError, match="ATOM is serving this model without images"):
            llm.generate(input_ids=PROMPTS[1], image_data=images.url(images.PICTURES[0]))
        assert tokens_of(generate(llm, PROMPTS, 8)) == reference.greedy(tiny(name), PROMPTS, 8)
