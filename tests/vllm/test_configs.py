"""What vLLM's own config classes make of a checkpoint."""

import pytest

from atom_core.errors import UnsupportedError
from tests.support.marks import slow_except
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY

# vLLM takes long to import each model that sees, and other tests serve those from the same files.
_WITHOUT_IMAGES = [name for name in ONE_OF_EACH_FAMILY if name not in checkpoints.SEEING]


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(["deepseek-v4", "deepseek-v32", "minimax-m3"], _WITHOUT_IMAGES))
def test_vllm_reads_each_config_as_transformers_saves_it(tiny, name):
    from vllm import EngineArgs

    from atom_vllm.translation import checkpoint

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
