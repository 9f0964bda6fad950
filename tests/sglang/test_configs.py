"""What SGLang's own config classes make of a checkpoint."""

import pytest

from atom_core.checkpoint.config import Config
from tests.support.marks import slow_except
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY
from tests.support.sglang.engines import engine, generate, tokens_of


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


@pytest.mark.slow
def test_text_alone_is_allowed_under_the_name_that_sglang_is_told(tiny):
    prompts = [checkpoints.prompt(length, seed=length) for length in (1, 9)]
    with engine(tiny("deepseek-v4"), language_model_only=True) as llm:
        assert tokens_of(generate(llm, prompts, 4)) == reference.greedy(tiny("deepseek-v4"), prompts, 4)
