"""Dynamic RoPE and LongRoPE give each request transformers' answer, whatever else the engine serves."""

import pytest

from atom_core.runtime.long_context import cache_salt
from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import (
    assert_tokens,
)
from tests.support.hosts.interface import Drafts
from tests.support.models import (
    long_context,
)
from tests.support.models.checkpoints import prompt
from tests.support.models.long_context import CONTEXT, NEW_TOKENS, ORIGINAL, PROMPTS, TEXT

# Prompts are cut, and the cache cannot hold all requests at once.
_OPTIONS = {
    "context_length": CONTEXT,
    "step_tokens": 40,
    "vllm": {"block_size": 16, "num_gpu_blocks_override": 16},
    "sglang": {"max_total_tokens": 200, "schedule_conservativeness": 0.05},
}
each_kind = pytest.mark.parametrize("kind", ["longrope", "dynamic"], scope="class")


def assert_answers(llm, folder, prompts, max_tokens=NEW_TOKENS, **request):
    outputs = llm.generate(prompts, max_tokens, logprobs=0, **request)
    for ids, output in zip(prompts, outputs, strict=True):
        long_context.assert_answer(folder, ids, output.tokens, output.logprobs, max_tokens)
    return outputs


@each_kind
class TestOneEngine:
    @pytest.fixture(scope="class")
    def folder(self, kind, tmp_path_factory):
        return long_context.save(kind, tmp_path_factory.mktemp(kind))

    @pytest.fixture(scope="class")
    def llm(self, folder):
        with host.engine(folder, **_OPTIONS) as llm:
            yield llm

    def test_requests_of_all_lengths_together_and_under_preemption(self, folder, llm):
        for prompts in (PROMPTS, PROMPTS[::-1]):
            assert_answers(llm, folder, prompts)
        before = llm.counts()
        if HOST == "vllm":
            assert before.preemptions > 0
        assert_answers(llm, folder, [TEXT[start : start + 14] for start in range(6)] + [TEXT[:55]], 60)
        assert (llm.counts() - before).preemptions > 0

    def test_only_requests_with_equal_frequencies_share_pages(self, kind, folder, llm):
        assert llm.reset_prefix_cache()
        outputs = [assert_answers(llm, folder, [TEXT[:length]])[0] for length in (100, 20, 25, 100, 70)]
        expected = per_host(vllm=[0, 0, 16, 96, 64], sglang=[0, 0, 20, 99, 69])
        if kind == "dynamic":
            expected[-1] = 0
        assert [output.num_cached_tokens for output in outputs] == expected

    def test_the_logprobs_of_a_growing_and_of_a_long_prompt(self, folder, llm):
        prompts = [TEXT[:35], TEXT[:100]]
        for ids, output in zip(prompts, assert_answers(llm, folder, prompts, prompt_logprobs=0), strict=True):
            long_context.assert_prompt_logprobs(folder, ids, output.prompt_logprobs)

    def test_a_short_request_with_no_max_tokens(self, folder, llm):
        (output,) = llm.generate([TEXT[:20]], None, logprobs=0)
        assert len(output.tokens) > 2 * ORIGINAL
        length = per_host(vllm=CONTEXT - 20, sglang=len(output.tokens))
        long_context.assert_answer(folder, TEXT[:20], output.tokens, output.logprobs, length)

    def test_a_salt_cannot_reach_the_pages_of_a_long_request(self, kind, folder, llm):
        llm.generate([TEXT[:100]], NEW_TOKENS)
        forged = cache_salt(ORIGINAL + 1 if kind == "longrope" else 100, None)
        (output,) = assert_answers(llm, folder, [TEXT[:20]], salt=forged)
        assert output.num_cached_tokens == 0


@pytest.mark.slow
@each_kind
def test_with_drafts(tmp_path, kind):
    folder = long_context.save(kind, tmp_path)
    inferred = {"vllm": _OPTIONS["vllm"] | {"speculative_config": {"method": None}}}
    with host.engine(folder, drafts=Drafts("draft_model", model=folder), **_OPTIONS | inferred) as llm:
        assert_answers(llm, folder, PROMPTS)
        assert llm.counts().accepted > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "feature"),
    [
        pytest.param("longrope", {"pipeline_parallel_size": 2}, marks=pytest.mark.only_on("vllm")),
        pytest.param("longrope", {"enable_mixed_chunk": True}, marks=pytest.mark.only_on("sglang")),
        pytest.param("dynamic", {"enable_mixed_chunk": True}, marks=pytest.mark.only_on("sglang")),
    ],
    ids=str,
)
def test_beside_a_feature_of_the_hosts_own(tmp_path, kind, feature):
    folder = long_context.save(kind, tmp_path)
    with host.engine(folder, **_OPTIONS | {HOST: _OPTIONS[HOST] | feature}) as llm:
        assert_answers(llm, folder, PROMPTS)


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "served"), [(None, 256), (400, 400)])
def test_longrope_keeps_to_its_original_context_unless_asked(tiny, asked, served):
    with host.engine(tiny("phi3-longrope"), context_length=asked) as llm:
        assert llm.context_length == served
        assert_tokens(llm, tiny("phi3-longrope"), [prompt(served - 20)], 10)
