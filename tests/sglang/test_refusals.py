"""Errors reach the caller of Engine(...), from the front process, before any other starts."""

import re

import psutil
import pytest

from atom_core import CheckpointError, Runner
from atom_core.errors import UnsupportedError
from tests import checkpoints
from tests.checkpoints import FAULTS
from tests.sglang.engines import engine


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_checkpoint_gets_the_cores_words(tiny, tmp_path, fault):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    FAULTS[fault][0](folder)
    with pytest.raises(CheckpointError) as standalone:
        Runner(folder)
    before = set(psutil.Process().children())
    with pytest.raises(CheckpointError, match=re.escape(str(standalone.value))), engine(folder):
        pass
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, "cache dtype fp8_e4m3"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"load_format": "gguf"}, "--load-format gguf"),
        ({"speculative_algorithm": "EAGLE"}, "speculative decoding"),
        ({"pp_size": 2}, "--pp-size 2"),
        ({"dp_size": 2}, "--dp-size"),
        ({"tp_size": 4}, "6 attention heads do not divide among 4 ranks"),
        ({"is_embedding": True}, "pooling"),
        ({"enable_lora": True}, "LoRA"),
        ({"attention_backend": "triton"}, "--attention-backend triton"),
        ({"model_impl": "transformers"}, "--model-impl transformers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_feature_is_named(tiny, options, message):
    with pytest.raises(UnsupportedError, match=message), engine(tiny("llama"), **options):
        pass
