"""A model that is larger than the memory."""

import pytest

from atom_core import machine
from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import SHORT_PROMPTS, assert_tokens
from tests.support.models import gguf_files


@pytest.mark.usefixtures("own_cache")
def test_an_moe_of_twice_the_memory(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 10, "moe_intermediate_size": 768, "num_key_value_heads": 1}
    file, dequantized = gguf_files.save_pair("qwen3-moe", ["Q8_0"], tmp_path, **sizes)
    size = file.stat().st_size // 2
    monkeypatch.setattr(machine, "usable_memory", lambda: machine.Memory(size, size))
    default_cache = {per_host(vllm="kv_cache_memory_bytes", sglang="max_total_tokens"): None}
    with host.engine(file, context_length=128, **{HOST: default_cache}) as llm:
        assert_tokens(llm, dequantized, SHORT_PROMPTS, 8)
