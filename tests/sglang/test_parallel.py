import os

import psutil
import pytest

from atom_sglang import launch
from tests.support import servers
from tests.support.models import reference
from tests.support.models.reference import REAL_MOE
from tests.support.sglang.engines import PROMPTS, assert_like_transformers, engine, generate, tokens_of


@pytest.mark.parametrize(
    "layout",
    [{"tp_size": 2}, {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}],
    ids=str,
)
def test_greedy_tokens(tiny, layout):
    expected = reference.greedy(tiny("deepseek-v3"), PROMPTS, 12)
    with engine(tiny("deepseek-v3"), chunked_prefill_size=64, **layout) as llm:
        assert tokens_of(generate(llm, PROMPTS, 12)) == expected
        assert servers.beyond_loopback(psutil.Process().children(recursive=True)) == []
        # Under DP this leaves a rank idle.
        assert tokens_of(generate(llm, PROMPTS[2:3], 12)) == expected[2:3]
        # Ranks that drew different tokens would go on from different texts.
        (drawn,) = generate(llm, PROMPTS[1:2], 12, {"return_logprob": True}, temperature=1)
    tokens = drawn["output_ids"]
    rows = reference.logits(tiny("deepseek-v3"), PROMPTS[1] + tokens).log_softmax(-1)[len(PROMPTS[1]) - 1 : -1]
    reported = [entry[0] for entry in drawn["meta_info"]["output_token_logprobs"]]
    assert reported == pytest.approx(rows[range(12), tokens].tolist(), abs=1e-4)


def test_ranks_keep_to_loopback_with_no_variable_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with launch.meeting_locally():
        assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["SGLANG_HOST_IP"]) == ("lo", "127.0.0.1")
        assert os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith("file://")
    assert not os.environ


def test_windows_at_tp_2(tiny):
    with engine(tiny("gpt-oss"), chunked_prefill_size=64, tp_size=2) as llm:
        assert_like_transformers(llm, tiny("gpt-oss"), PROMPTS, 16)


@pytest.mark.slow
@pytest.mark.heavy
def test_real_moe_at_tp_2():
    prompts = reference.mixed_prompts(REAL_MOE)[1:3]
    with engine(REAL_MOE, tp_size=2) as llm:
        assert tokens_of(generate(llm, prompts, 6)) == reference.greedy(REAL_MOE, prompts, 6)
    reference.load.cache_clear()
