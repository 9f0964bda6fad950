"""Real checkpoints of a billion parameters or more, in float32."""

import pytest

from tests.support.hosts import host
from tests.support.hosts.answers import (
    assert_like_transformers,
    assert_tokens,
)
from tests.support.hosts.interface import tokens_of
from tests.support.models import (
    reference,
)
from tests.support.models.reference import REAL_MOE

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

_CACHE = {"vllm": {"kv_cache_memory_bytes": 256 << 20}}


@pytest.fixture(autouse=True)
def free_the_reference():
    yield
    reference.load.cache_clear()


def test_a_moe():
    prompts = reference.mixed_prompts(REAL_MOE)
    with host.engine(REAL_MOE, step_tokens=96, page_size=16, **_CACHE) as llm:
        assert_like_transformers(llm, REAL_MOE, prompts[-2:], 8)
        assert llm.reset_prefix_cache()
        assert_tokens(llm, REAL_MOE, prompts, 12)


def test_a_moe_at_tp_2():
    with host.engine(REAL_MOE, tp=2, **_CACHE) as llm:
        assert_tokens(llm, REAL_MOE, reference.mixed_prompts(REAL_MOE)[1:3], 6)


@pytest.mark.parametrize("model", reference.REAL_LARGER)
def test_dense_models(model):
    prompts = reference.mixed_prompts(model)[1:4:2]
    expected = reference.greedy(model, prompts, 6)
    reference.load.cache_clear()
    with host.engine(model, context_length=512, **_CACHE) as llm:
        assert tokens_of(llm.generate(prompts, 6)) == expected
