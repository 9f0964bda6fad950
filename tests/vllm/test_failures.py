"""Through the Python API: a request that is malformed, or has no answer, fails alone and shows nothing of another."""

import contextlib
import math
import sys

import pytest
import torch

from atom_core.runtime.sampling import ALL_BANNED
from tests.support import fuzzing
from tests.support.models import checkpoints, fragile, heads, reference
from tests.support.models.fragile import END, POISON
from tests.support.vllm import request_fields
from tests.support.vllm.engines import engine, generate, metric, tokens_of

PROMPT = [1, 2, 3, 1, 2]
NOT_FINITE = "ATOM computed logits that are not finite"
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
_SMALL_STEPS = {"block_size": 16, "max_num_batched_tokens": 48, "max_num_seqs": 16}
FAILING = [
    ([1, POISON, 2], {"temperature": 0}, NOT_FINITE),
    ([1, POISON, 2], {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "logprobs": 2}, NOT_FINITE),
    ([POISON, *[4] * 100], {"prompt_logprobs": 1}, NOT_FINITE),
    (PROMPT, {"allowed_token_ids": [POISON], "n": 2}, NOT_FINITE),
    (PROMPT, {"allowed_token_ids": [END], "min_tokens": 1, "temperature": 0}, ALL_BANNED),
    (PROMPT, {"allowed_token_ids": [64], "bad_words": ["aaaa"], "top_p": 0.5}, ALL_BANNED),
    (list(range(200)), {"repetition_penalty": 2e-38, "temperature": 0.01}, "makes a score infinite"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fragile.save(tmp_path_factory.mktemp("fragile"))


def assert_each_fails_alone(llm, folder):
    from vllm import SamplingParams

    from atom_vllm.failures import FailedRequestsError

    prompts = [PROMPT, *(prompt for prompt, _, _ in FAILING), PROMPT]
    greedy = SamplingParams(temperature=0, max_tokens=20, logprobs=1)
    params = [greedy, *(SamplingParams(**options) for _, options, _ in FAILING), greedy]
    with pytest.raises(FailedRequestsError, match=f"{len(FAILING)} of {len(prompts)} .* {NOT_FINITE}") as caught:
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    first, *failed, last = caught.value.outputs
    assert tokens_of([first, last]) == reference.greedy(folder, [PROMPT] * 2, 20)
    for output, (_, _, cause) in zip(failed, FAILING, strict=True):
        for sample in output.outputs:
            assert sample.finish_reason == "error"
            assert cause in sample.stop_reason


def extreme_calls():
    """Each is a prompt, the arguments of SamplingParams, and those of `add_request`."""
    from vllm.lora.request import LoRARequest

    prompt = {"prompt_token_ids": PROMPT}
    for name, values in request_fields.SAMPLING_PARAMS.items():
        yield from ((prompt, {name: value}, {}) for value in values)
    yield prompt, {"min_tokens": 2**31, "max_tokens": 2**31}, {}
    for ids in (*fuzzing.TOKEN_LISTS, [1.5], [1.0], [True], ["a"], [[1]], [math.nan], None):
        yield {"prompt_token_ids": ids}, {}, {}
    for text in (*fuzzing.TEXTS, 1):
        yield text, {}, {}
        yield prompt | {"cache_salt": text}, {}, {}
        yield prompt, {}, {"session_id": text}
        yield prompt, {}, {"trace_headers": {"a": text}}
    for number in (*fuzzing.INTEGERS, math.nan, "text", None):
        yield prompt, {}, {"priority": number}
        yield prompt, {}, {"arrival_time": number}
    yield {"type": "embeds", "prompt_embeds": torch.zeros(2, 72)}, {}, {}
    yield prompt | {"multi_modal_data": {"image": 1}}, {}, {}
    yield prompt, {}, {"lora_request": LoRARequest("a", 1, "absent")}


def sampling_params(options):
    from vllm.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams

    classes = {"structured_outputs": StructuredOutputsParams, "repetition_detection": RepetitionDetectionParams}
    built = {name: classes[name](**value) for name, value in options.items() if name in classes}
    return SamplingParams(**{"max_tokens": 3} | options | built)


def run_until(llm, name):
    """Steps the engine until that request has finished."""
    while True:
        for output in llm.llm_engine.step():
            if output.request_id == name and output.finished:
                return output


class TestOneEngine:
    @pytest.fixture(scope="class", params=["plain", "ngram"])
    @staticmethod
    def llm(request, folder):
        speculation = dict(_NGRAM) if request.param == "ngram" else None
        with engine(folder, speculative_config=speculation, scheduling_policy="priority", **_SMALL_STEPS) as llm:
            yield llm

    def test_a_request_with_no_answer_fails_alone(self, llm, folder):
        assert_each_fails_alone(llm, folder)

    def test_a_nan_stays_out_of_the_prefix_cache(self, llm, folder):
        shared = list(range(10, 42))
        with pytest.raises(RuntimeError, match=NOT_FINITE):
            generate(llm, [[*shared, POISON]])
        (output,) = generate(llm, [[*shared, 7]], temperature=0, max_tokens=6)
        assert output.num_cached_tokens == len(shared)
        assert tokens_of([output]) == reference.greedy(folder, [[*shared, 7]], 6)

    def test_a_row_past_the_last_token_fails_nothing(self, llm):
        """Token 64 is "a". A draft of the third leads to a row that bans everything."""
        sampling = {"allowed_token_ids": [64], "bad_words": ["aaaa"], "temperature": 0, "max_tokens": 3}
        assert tokens_of(generate(llm, [[64] * 8], **sampling)) == [[64] * 3]

    def test_extreme_calls_raise_at_once_or_finish(self, llm, folder):
        from vllm import SamplingParams

        public = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
        assert public <= set(request_fields.SAMPLING_PARAMS)
        (expected,) = reference.greedy(folder, [PROMPT], 8)
        calls = list(extreme_calls())
        for first in range(0, len(calls), 12):
            for index, (prompt, options, arguments) in enumerate(calls[first : first + 12]):
                with contextlib.suppress(Exception):
                    llm.llm_engine.add_request(str(index), prompt, sampling_params(options), **arguments)
            llm.llm_engine.add_request(
                "steady", {"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, max_tokens=8)
            )
            assert tokens_of([run_until(llm, "steady")]) == [expected]
            for _ in range(300):
                if llm.llm_engine.has_unfinished_requests():
                    llm.llm_engine.step()
            assert not llm.llm_engine.has_unfinished_requests(), calls[first : first + 12]

    def test_a_huge_max_tokens_runs_to_the_models_length(self, llm):
        (tokens,) = tokens_of(generate(llm, [[5] * 250], max_tokens=sys.maxsize, ignore_eos=True))
        assert len(tokens) == 6

    @pytest.mark.parametrize(
        ("options", "name"),
        [({"max_tokens": 2.5}, "max_tokens"), ({"top_k": 10**30}, "top_k"), ({"stop": "\ud800"}, "stop")],
    )
    def test_what_an_engine_in_another_process_could_not_read_is_refused(self, llm, options, name):
        from vllm.exceptions import VLLMValidationError

        with pytest.raises(VLLMValidationError, match=f"ATOM cannot pass {name} "):
            generate(llm, [PROMPT], **options)

    def test_refused_calls_name_atom_and_change_nothing(self, llm, folder):
        from vllm.exceptions import VLLMValidationError
        from vllm.lora.request import LoRARequest

        adapter = LoRARequest("a", 1, "absent")
        for call, cause in [
            (llm.sleep, "releasing memory"),
            (lambda: llm.embed("a"), "pooling"),
            (lambda: llm.classify("a"), "pooling"),
            (lambda: llm.score("a", "b"), "pooling"),
            (lambda: llm.generate("a", lora_request=adapter), "LoRA"),
            (lambda: llm.llm_engine.add_lora(adapter), "LoRA"),
            (lambda: llm.generate({"prompt_embeds": torch.zeros(2, 72)}), "prompt embeddings"),
            (lambda: llm.collective_rpc("reset_weights"), "changing the weights"),
            (lambda: generate(llm, [PROMPT], trace_decode_token_ids=[1]), "trace replay"),
        ]:
            with pytest.raises(VLLMValidationError, match=f"ATOM does not support {cause}"):
                call()
        assert llm.llm_engine.list_loras() == set()
        assert tokens_of(generate(llm, [PROMPT], temperature=0, max_tokens=8)) == reference.greedy(folder, [PROMPT], 8)


@pytest.mark.parametrize(
    "layout", ["pipeline_parallel_size", pytest.param("tensor_parallel_size", marks=pytest.mark.slow)]
)
def test_failing_alone_on_two_ranks(folder, layout):
    with engine(folder, **_SMALL_STEPS, **{layout: 2}) as llm:
        assert_each_fails_alone(llm, folder)


def test_drafts_of_a_head_show_nothing_of_an_earlier_request(tmp_path):
    """The last two requests have one token left to compute, as they join a batch that is verifying drafts."""
    from vllm import SamplingParams

    folder = heads.WithHead("glm4-moe").save(tmp_path)
    poison = checkpoints.VOCABULARY - 1
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(torch.nan))
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 4}, "disable_log_stats": False}
    with engine(folder, skip_tokenizer_init=True, **options) as llm:

        def add(name, ids, **sampling):
            params = SamplingParams(temperature=0, allowed_token_ids=[1], **sampling)
            llm.llm_engine.add_request(name, {"prompt_token_ids": ids}, params)

        add("running", PROMPT, max_tokens=100)
        add("earlier", list(range(100, 120)), max_tokens=2)
        run_until(llm, "earlier")
        add("short", [9], max_tokens=2, prompt_logprobs=1)
        assert run_until(llm, "short").prompt_logprobs == [None]
        add("poisoned", [poison], max_tokens=2)
        assert NOT_FINITE in run_until(llm, "poisoned").outputs[0].stop_reason
        assert tokens_of([run_until(llm, "running")]) == [[1] * 100]
        assert metric(llm, "vllm:spec_decode_num_draft_tokens") > 0


def test_an_overflow_of_float16_says_so(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1e6))
    with (
        engine(folder, skip_tokenizer_init=True, dtype="float16") as llm,
        pytest.raises(RuntimeError, match=r"overflowed float16.*bfloat16"),
    ):
        generate(llm, [PROMPT])
