"""Drafts beside vLLM's padding, and on its data-parallel ranks."""

import pytest

from tests.support import servers
from tests.support.models import heads, reference
from tests.support.vllm.engines import PROMPTS, SERVER_FLAGS, complete, engine, tokens_of


def test_a_new_request_that_vllm_would_pad_with_drafts(tmp_path):
    """Its one token joins a decoding batch. Token 0 follows it, which is also what padding would hold."""
    from vllm import SamplingParams

    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    last = [heads.CYCLE - 1]
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    steps = {"block_size": 16, "max_num_batched_tokens": 48, "max_num_seqs": 8}
    with engine(folder, skip_tokenizer_init=True, speculative_config=drafts, **steps) as llm:
        outputs = {}
        sampling = SamplingParams(temperature=0, max_tokens=12, presence_penalty=1e-6)
        for name, ids in (("running", heads.COUNTING[0]), ("new", last)):
            llm.llm_engine.add_request(name, {"prompt_token_ids": ids}, sampling)
            for _ in range(2 if name == "running" else 12):
                outputs |= {output.request_id: output for output in llm.llm_engine.step()}
        assert tokens_of([outputs["new"]]) == reference.greedy(folder, [last], 12)


@pytest.mark.slow
@pytest.mark.heavy
def test_data_parallel_ranks_with_split_experts(tmp_path):
    folder = heads.WithHead("deepseek-v3").save(tmp_path)
    speculation = '{"method": "mtp", "num_speculative_tokens": 3}'
    flags = (
        *SERVER_FLAGS,
        "-dp",
        2,
        "--enable-expert-parallel",
        "--api-server-count",
        1,
        "--speculative-config",
        speculation,
    )
    options = {"log": tmp_path / "log", "ready": "Application startup complete"}
    with servers.server("vllm", folder, *flags, **options) as client:
        assert [complete(client, ids, 12) for ids in PROMPTS] == reference.greedy(folder, PROMPTS, 12)
