import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import servers
from tests.support.models import reference
from tests.support.models.checkpoints import prompt
from tests.support.vllm.engines import SERVER_FLAGS, complete, engine, generate, tokens_of

PROMPTS = [prompt(length, seed=length) for length in (1, 9, 70, 33)]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"pipeline_parallel_size": 2},
        {"prefill_context_parallel_size": 2},
        pytest.param(
            {"prefill_context_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
            marks=pytest.mark.slow,
        ),
        pytest.param({"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_greedy_tokens(tiny, layout):
    expected = reference.greedy(tiny("deepseek-v3"), PROMPTS, 12)
    options = {"skip_tokenizer_init": True, "block_size": 16, "max_num_batched_tokens": 32, "max_num_seqs": 8}
    with engine(tiny("deepseek-v3"), **options, **layout) as llm:
        for _ in range(2):
            assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=12)) == expected


@pytest.mark.slow
def test_dp_server_with_split_experts_and_then_a_killed_rank(tiny, tmp_path):
    model = tiny("deepseek-v3")
    log = tmp_path / "log"
    flags = (*SERVER_FLAGS, "--data-parallel-size", 2, "--enable-expert-parallel", "--api-server-count", 1)
    with (
        servers.server(
            "vllm", model, *flags, log=log, ready="Application startup complete", VLLM_WORKER_MULTIPROC_METHOD="fork"
        ) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        expected = reference.greedy(model, PROMPTS, 12)
        assert list(pool.map(lambda ids: complete(client, ids, 12), PROMPTS)) == expected
        assert complete(client, PROMPTS[2], 12) == expected[2]
        assert not servers.beyond_loopback(servers.members(client.process))

        in_flight = [pool.submit(complete, client, ids, 2400) for ids in PROMPTS]
        time.sleep(1)
        servers.assert_a_killed_rank_ends_all(client, "DP1", in_flight, openai.APIError)
