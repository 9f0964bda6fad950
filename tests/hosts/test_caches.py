"""Sparse attention, compressed caches and recurrent state."""

import pytest

from tests.support.hosts import host, per_host
from tests.support.hosts.answers import (
    CHUNKED,
    PROMPTS,
    SHORT_PROMPTS,
    assert_like_transformers,
    assert_tokens,
)
from tests.support.models import (
    checkpoints,
)
from tests.support.models.checkpoints import prompt


@pytest.mark.parametrize("name", ["deepseek-v32", "glm-dsa"])
def test_sparse_attention(tiny, name):
    with host.engine(tiny(name), **CHUNKED) as llm:
        assert_like_transformers(llm, tiny(name), PROMPTS, 16)
        assert_tokens(llm, tiny(name), PROMPTS[:1], 16)
        (again,) = assert_tokens(llm, tiny(name), PROMPTS[2:3], 16)
        assert again.num_cached_tokens > 0


@pytest.mark.every_version_on("sglang")
@pytest.mark.slow_on("vllm")
def test_compressed_caches(tiny):
    with host.engine(tiny("deepseek-v4"), **CHUNKED) as llm:
        assert_like_transformers(llm, tiny("deepseek-v4"), PROMPTS, 20)


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("qwen3-next", 1),
        pytest.param("qwen3-next", 2, marks=pytest.mark.slow_on("vllm")),
        pytest.param("deepseek-v4", 1, marks=pytest.mark.slow_on("sglang")),
        # vLLM gives these blocks of 128 tokens, and has a test of its own for them.
        pytest.param("kimi-linear", 1, marks=[pytest.mark.slow, pytest.mark.only_on("sglang")]),
        pytest.param("kimi-k3", 1, marks=[pytest.mark.slow, pytest.mark.only_on("sglang")]),
    ],
)
def test_state_across_prefix_hits_and_preemption(tiny, tmp_path, name, tp):
    model = tiny(name)
    folder = checkpoints.count_hash_layers(checkpoints.copy(model, tmp_path))
    pages = 64 if name == "deepseek-v4" else 20
    tight = {
        "vllm": {"num_gpu_blocks_override": pages, "max_model_len": 128, "max_num_batched_tokens": 48},
        "sglang": {"max_total_tokens": 300, "schedule_conservativeness": 0.05},
    }
    prompts = per_host(vllm=SHORT_PROMPTS, sglang=PROMPTS)
    with host.engine(folder, tp=tp, **CHUNKED, **tight) as llm:
        for batch in (prompts, prompts[:1], prompts[2:3]):
            outputs = assert_tokens(llm, model, batch, 16)
        (continued,) = assert_tokens(llm, model, [prompts[2] + outputs[0].tokens + [3, 4]], 8)
        assert continued.num_cached_tokens > per_host(vllm=0, sglang=150)

        lengths = per_host(vllm=[9] * 7, sglang=[30] * 6)
        crowd = [prompt(70), *(prompt(length, seed) for seed, length in enumerate(lengths, 1))]
        llm.generate([per_host(vllm=crowd[0], sglang=crowd[0][:60])], 1)  # SGLang keeps the state of a request's end
        before = llm.counts()
        outputs = assert_tokens(llm, model, crowd, 50)
        assert outputs[0].num_cached_tokens > 0
        assert (llm.counts() - before).preemptions > 0
