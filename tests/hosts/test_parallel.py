"""Each layout of ranks that a host has."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support import servers
from tests.support.hosts import host, per_host
from tests.support.hosts.answers import (
    CHUNKED,
    PROMPTS,
    SHORT_PROMPTS,
    assert_like_transformers,
    assert_logprobs,
)
from tests.support.hosts.interface import tokens_of
from tests.support.models import (
    reference,
)


def only(name, layout, *marks):
    return pytest.param({name: layout}, marks=[pytest.mark.only_on(name), *marks], id=str(layout))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tp": 2}, marks=pytest.mark.slow_on("vllm"), id="TP 2"),
        only("vllm", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        only("vllm", {"pipeline_parallel_size": 2}),
        only("vllm", {"prefill_context_parallel_size": 2}),
        only(
            "vllm",
            {"prefill_context_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
            pytest.mark.slow,
        ),
        only("vllm", {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, pytest.mark.slow),
        only("sglang", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}),
        only("sglang", {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}),
    ],
)
def test_greedy_and_drawn_tokens(tiny, layout):
    model = tiny("deepseek-v3")
    expected = reference.greedy(model, PROMPTS, 12)
    with host.engine(model, **CHUNKED, **layout) as llm:
        for _ in range(2):
            assert tokens_of(llm.generate(PROMPTS, 12)) == expected
        assert servers.beyond_loopback(psutil.Process().children(recursive=True)) == []
        # Under DP this leaves a rank idle.
        assert tokens_of(llm.generate(PROMPTS[2:3], 12)) == expected[2:3]
        # Ranks that drew different tokens would go on from different texts.
        drawn = llm.generate(PROMPTS[1:2], 12, logprobs=0, temperature=1)
    assert len(drawn[0].tokens) == 12
    assert_logprobs(model, PROMPTS[1:2], drawn)


@pytest.mark.slow_on("vllm")
def test_windows_at_tp_2(tiny):
    with host.engine(tiny("gpt-oss"), tp=2, **CHUNKED) as llm:
        assert_like_transformers(llm, tiny("gpt-oss"), PROMPTS, 16)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_server_on_two_ranks_and_then_a_killed_rank(tiny, tmp_path):
    model = tiny("deepseek-v3")
    flags = per_host(
        vllm=("--data-parallel-size", 2, "--enable-expert-parallel", "--api-server-count", 1),
        sglang=("--tp-size", 2, "--max-total-tokens", 8192),
    )
    with (
        host.server(model, *host.TINY_FLAGS, *flags, log=tmp_path / "log") as client,
        ThreadPoolExecutor(4) as pool,
    ):
        expected = reference.greedy(model, SHORT_PROMPTS, 12)
        assert list(pool.map(lambda ids: host.complete(client, ids, 12), SHORT_PROMPTS)) == expected
        assert host.complete(client, SHORT_PROMPTS[2], 12) == expected[2]
        assert not servers.beyond_loopback(servers.members(client.process))

        in_flight = [pool.submit(host.complete, client, ids, 2400) for ids in SHORT_PROMPTS]
        time.sleep(1)
        assert not any(request.done() for request in in_flight)
        title = per_host(vllm="DP1", sglang="scheduler_TP1")
        [member for member in servers.members(client.process) if title in " ".join(member.cmdline())][-1].kill()
        # Within the times that docs/parallelism.md states.
        for request in in_flight:
            assert isinstance(request.exception(timeout=30), openai.APIError)
        servers.wait_until(lambda: not servers.members(client.process), 60)
