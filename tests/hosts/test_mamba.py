"""Models with Mamba-2 or short convolutions, one of which has no attention, and Llama-Nemotron."""

import pytest

from tests.support.hosts import host
from tests.support.hosts.answers import PROMPTS, assert_like_transformers, assert_tokens
from tests.support.hosts.interface import Drafts
from tests.support.models import checkpoints
from tests.support.models.nemotron_head import NemotronWithHead

pytestmark = pytest.mark.slow


def assert_cold_and_after_a_hit(llm, folder):
    """SGLang keeps the state of a request's end, so the hit is the next turn of a conversation."""
    assert_like_transformers(llm, folder, PROMPTS, 12, min_cached=0)
    (output,) = llm.generate(PROMPTS[2:3], 12)
    (continued,) = assert_tokens(llm, folder, [PROMPTS[2] + output.tokens + [3, 4]], 8)
    assert continued.num_cached_tokens > 0


@pytest.mark.parametrize("name", ["granite4", "falcon-h1", "lfm2-moe", "llama-nemotron"])
def test_a_family(tiny, name):
    with host.engine(tiny(name), step_tokens=64) as llm:
        assert_cold_and_after_a_hit(llm, tiny(name))


def test_a_model_with_no_attention_and_its_drafts(tiny, tmp_path):
    """As released, its config has no attention heads and no length."""
    folder = checkpoints.copy(tiny("mamba2"), tmp_path)
    checkpoints.edit_config(folder, ["num_attention_heads", "num_key_value_heads", "max_position_embeddings"])
    short_ngrams = {"speculative_config": {"prompt_lookup_min": 1, "prompt_lookup_max": 3}}
    longer = {"max_position_embeddings": 4096}
    with host.engine(
        folder, step_tokens=64, drafts=Drafts("ngram"), overrides=longer, context_length=4096, vllm=short_ngrams
    ) as llm:
        assert llm.context_length == 4096
        assert_cold_and_after_a_hit(llm, tiny("mamba2"))
        assert llm.counts().drafted > 0


def test_nemotron_with_its_mtp_head(tiny, tmp_path):
    with host.engine(NemotronWithHead().save(tmp_path), step_tokens=64, drafts=Drafts("mtp")) as llm:
        assert_cold_and_after_a_hit(llm, tiny("nemotron3"))
        assert llm.counts().drafted > 0
