import pytest

from tests.support.models import reference
from tests.support.models.reference import REAL_MOE
from tests.support.vllm.engines import engine, generate, tokens_of

pytestmark = [pytest.mark.slow, pytest.mark.heavy]


def test_greedy_tokens_in_float32():
    prompts = reference.mixed_prompts(REAL_MOE)
    expected = reference.greedy(REAL_MOE, prompts, 12)
    with engine(REAL_MOE, max_num_batched_tokens=96, max_num_seqs=8, kv_cache_memory_bytes=256 << 20) as llm:
        assert tokens_of(generate(llm, prompts, temperature=0, max_tokens=12)) == expected


def test_greedy_tokens_at_tp_2():
    prompts = reference.mixed_prompts(REAL_MOE)[1:3]
    with engine(REAL_MOE, tensor_parallel_size=2, kv_cache_memory_bytes=256 << 20) as llm:
        assert tokens_of(generate(llm, prompts, temperature=0, max_tokens=6)) == reference.greedy(REAL_MOE, prompts, 6)
    reference.load.cache_clear()


@pytest.mark.parametrize("model", reference.REAL_LARGER)
def test_larger_models(model):
    prompts = reference.mixed_prompts(model)[1:4:2]
    expected = reference.greedy(model, prompts, 6)
    reference.load.cache_clear()
    with engine(model, max_model_len=512, kv_cache_memory_bytes=256 << 20) as llm:
        assert tokens_of(generate(llm, prompts, temperature=0, max_tokens=6)) == expected
