"""Dynamic RoPE and LongRoPE give each request transformers' answer, whatever else the engine serves."""

import asyncio

import pytest

from atom_core.runtime.long_context import cache_salt
from tests.support.models import long_context
from tests.support.models.long_context import CONTEXT, NEW_TOKENS, ORIGINAL, PROMPTS, TEXT
from tests.support.vllm.engines import engine, generate, metric

_BLOCK = 16
# Prompts are cut, and the cache cannot hold all requests at once.
_OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": CONTEXT,
    "block_size": _BLOCK,
    "num_gpu_blocks_override": 16,
    "max_num_batched_tokens": 40,
    "max_num_seqs": 8,
    "disable_log_stats": False,
}
_GREEDY = {"temperature": 0, "logprobs": 0, "max_tokens": NEW_TOKENS}


def assert_answers(folder, prompts, outputs, max_tokens=NEW_TOKENS):
    for ids, output in zip(prompts, outputs, strict=True):
        (new,) = output.outputs
        logprobs = [row[token].logprob for row, token in zip(new.logprobs, new.token_ids, strict=True)]
        long_context.assert_answer(folder, ids, new.token_ids, logprobs, max_tokens)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"], scope="class")
class TestOneEngine:
    @pytest.fixture(scope="class")
    def folder(self, kind, tmp_path_factory):
        return long_context.save(kind, tmp_path_factory.mktemp(kind))

    @pytest.fixture(scope="class")
    def llm(self, folder):
        with engine(folder, **_OPTIONS) as llm:
            yield llm

    def test_requests_of_all_lengths_together_and_under_preemption(self, folder, llm):
        for prompts in (PROMPTS, PROMPTS[::-1]):
            assert_answers(folder, prompts, generate(llm, prompts, **_GREEDY))
        assert metric(llm, "vllm:num_preemptions") > 0

    def test_only_requests_with_equal_frequencies_share_pages(self, kind, folder, llm):
        assert llm.reset_prefix_cache()
        num_cached = []
        for ids in (TEXT[:100], TEXT[:20], TEXT[:25], TEXT[:100], TEXT[:70]):
            outputs = generate(llm, [ids], **_GREEDY)
            assert_answers(folder, [ids], outputs)
            num_cached.append(outputs[0].num_cached_tokens)
        assert num_cached == [0, 0, 16, 96, 64 if kind == "longrope" else 0]

    def test_the_logprobs_of_a_growing_and_of_a_long_prompt(self, folder, llm):
        prompts = [TEXT[:35], TEXT[:100]]
        outputs = generate(llm, prompts, prompt_logprobs=0, **_GREEDY)
        assert_answers(folder, prompts, outputs)
        for ids, output in zip(prompts, outputs, strict=True):
            logprobs = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
            long_context.assert_prompt_logprobs(folder, ids, logprobs)

    def test_a_short_request_with_no_max_tokens(self, folder, llm):
        outputs = generate(llm, [TEXT[:20]], **_GREEDY | {"max_tokens": None})
        assert_answers(folder, [TEXT[:20]], outputs, CONTEXT - 20)

    def test_a_salt_cannot_reach_the_pages_of_a_long_request(self, kind, folder, llm):
        from vllm import SamplingParams

        generate(llm, [TEXT[:100]], **_GREEDY)
        forged = {
            "prompt_token_ids": TEXT[:20],
            "cache_salt": cache_salt(ORIGINAL + 1 if kind == "longrope" else 100, None),
        }
        outputs = llm.generate([forged], SamplingParams(**_GREEDY), use_tqdm=False)
        assert outputs[0].num_cached_tokens == 0
        assert_answers(folder, [TEXT[:20]], outputs)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_the_original_length_is_the_default(tmp_path, kind):
    from vllm import EngineArgs

    arguments = EngineArgs(model=str(long_context.save(kind, tmp_path)), skip_tokenizer_init=True)
    assert arguments.create_engine_config().model_config.max_model_len == ORIGINAL


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_with_drafts(tmp_path, kind):
    folder = long_context.save(kind, tmp_path)
    with engine(folder, speculative_config={"model": str(folder), "num_speculative_tokens": 3}, **_OPTIONS) as llm:
        assert_answers(folder, PROMPTS, generate(llm, PROMPTS, **_GREEDY))
        assert metric(llm, "vllm:spec_decode_num_accepted_tokens") > 0


@pytest.mark.slow
def test_in_two_pipeline_stages(tmp_path):
    folder = long_context.save("longrope", tmp_path)
    with engine(folder, pipeline_parallel_size=2, **_OPTIONS) as llm:
        assert_answers(folder, PROMPTS, generate(llm, PROMPTS, **_GREEDY))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_prompt_that_is_streamed_across_the_original_length(tmp_path, kind):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    from atom_vllm import compat

    if not compat.bounds_streamed_input():
        pytest.skip("ATOM refuses streamed input in this vLLM")
    folder = long_context.save(kind, tmp_path)
    ends = [20, 40, 60, 80]

    async def pieces():
        for end in ends:
            yield StreamingInput({"prompt_token_ids": TEXT[end - 20 : end]})

    async def answers():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder), dtype="float32", **_OPTIONS))
        sampling = SamplingParams(**_GREEDY | {"max_tokens": 1}, output_kind=RequestOutputKind.DELTA)
        try:
            return [output.outputs[0] async for output in llm.generate(pieces(), sampling, "streamed")]
        finally:
            llm.shutdown()

    chosen = [pair for new in asyncio.run(answers()) for pair in zip(new.token_ids, new.logprobs or (), strict=True)]
    for end, (token, logprobs) in zip(ends, chosen, strict=True):
        long_context.assert_answer(folder, TEXT[:end], [token], [logprobs[token].logprob], max_tokens=1)
