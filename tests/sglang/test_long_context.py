"""Dynamic RoPE and LongRoPE give each request transformers' answer, whatever else the engine serves."""

import pytest

from atom_core.errors import UnsupportedError
from atom_core.runtime.long_context import cache_salt
from tests.support.models import long_context
from tests.support.models.long_context import CONTEXT, NEW_TOKENS, ORIGINAL, PROMPTS, TEXT
from tests.support.sglang.engines import engine, generate

# Prompts are cut, and the cache cannot hold all requests at once.
_OPTIONS = {
    "context_length": CONTEXT,
    "chunked_prefill_size": 40,
    "max_total_tokens": 200,
    "schedule_conservativeness": 0.05,
}


def ask(llm, prompts, max_tokens=NEW_TOKENS, **request):
    return generate(llm, prompts, max_tokens, {"return_logprob": True, **request})


def assert_answers(folder, prompts, outputs, max_tokens=NEW_TOKENS):
    for ids, output in zip(prompts, outputs, strict=True):
        logprobs = [logprob for logprob, *_ in output["meta_info"]["output_token_logprobs"]]
        long_context.assert_answer(folder, ids, output["output_ids"], logprobs, max_tokens)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"], scope="class")
class TestOneEngine:
    @pytest.fixture(scope="class")
    def folder(self, kind, tmp_path_factory):
        return long_context.save(kind, tmp_path_factory.mktemp(kind))

    @pytest.fixture(scope="class")
    def llm(self, folder):
        with engine(folder, **_OPTIONS) as llm:
            yield llm

    def test_requests_of_all_lengths_together_and_under_retraction(self, folder, llm):
        for prompts in (PROMPTS, PROMPTS[::-1]):
            assert_answers(folder, prompts, ask(llm, prompts))
        crowd = [TEXT[start : start + 14] for start in range(6)] + [TEXT[:55]]
        outputs = ask(llm, crowd, 60)
        assert_answers(folder, crowd, outputs, 60)
        assert any(output["meta_info"]["num_retractions"] for output in outputs)

    def test_only_requests_with_equal_frequencies_share_pages(self, kind, folder, llm):
        assert llm.flush_cache().success
        num_cached = []
        for ids in (TEXT[:100], TEXT[:20], TEXT[:25], TEXT[:100], TEXT[:70]):
            outputs = ask(llm, [ids])
            assert_answers(folder, [ids], outputs)
            num_cached.append(outputs[0]["meta_info"]["cached_tokens"])
        assert num_cached == [0, 0, 20, 99, 69 if kind == "longrope" else 0]

    def test_the_logprobs_of_a_growing_and_of_a_long_prompt(self, folder, llm):
        prompts = [TEXT[:35], TEXT[:100]]
        outputs = ask(llm, prompts, logprob_start_len=0)
        assert_answers(folder, prompts, outputs)
        for ids, output in zip(prompts, outputs, strict=True):
            logprobs = [logprob for logprob, *_ in output["meta_info"]["input_token_logprobs"][1:]]
            long_context.assert_prompt_logprobs(folder, ids, logprobs)

    def test_a_short_request_with_no_max_tokens(self, folder, llm):
        (output,) = ask(llm, [TEXT[:20]], None)
        assert len(output["output_ids"]) > 2 * ORIGINAL
        assert_answers(folder, [TEXT[:20]], [output], len(output["output_ids"]))

    def test_a_key_cannot_reach_the_pages_of_a_long_request(self, kind, folder, llm):
        from sglang.srt.managers.io_struct import GenerateReqInput

        ask(llm, [TEXT[:100]])
        forged = cache_salt(ORIGINAL + 1 if kind == "longrope" else 100, None)
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
        request = GenerateReqInput(input_ids=TEXT[:20], sampling_params=sampling, return_logprob=True, extra_key=forged)
        outputs = [llm.loop.run_until_complete(anext(llm.tokenizer_manager.generate_request(request, None)))]
        assert outputs[0]["meta_info"]["cached_tokens"] == 0
        assert_answers(folder, [TEXT[:20]], outputs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
@pytest.mark.parametrize("feature", ["drafts", "mixed chunks"])
def test_beside_another_feature(tmp_path, kind, feature):
    folder = long_context.save(kind, tmp_path)
    drafts = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(folder),
        "speculative_num_draft_tokens": 4,
    }
    with engine(folder, **_OPTIONS, **(drafts if feature == "drafts" else {"enable_mixed_chunk": True})) as llm:
        assert_answers(folder, PROMPTS, ask(llm, PROMPTS))


def test_a_streaming_session_is_refused_beyond_the_original_length(tmp_path):
    folder = long_context.save("dynamic", tmp_path)
    refused = pytest.raises(UnsupportedError, match=f"enable-streaming-session.*at most {ORIGINAL}")
    with refused, engine(folder, enable_streaming_session=True, **_OPTIONS):
        pass
