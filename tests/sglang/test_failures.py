"""A request whose logits hold no token fails alone, and none gets what belongs to another."""

import math

import numpy as np
import pytest
from fastapi import HTTPException

from atom_core.runtime.sampling import ALL_BANNED
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import VOCABULARY, prompt
from tests.support.sglang.engines import call, engine, generate, together, tokens_of

pytestmark = pytest.mark.every_version

POISON = VOCABULARY
"""A token whose embedding is NaN. The model never chooses it unless a bias forces it to."""
NOT_FINITE = "ATOM computed logits that are not finite"
CLEAN = prompt(40, seed=1)


def poisoned(name, folder):
    model = checkpoints.random_model(name, vocab_size=VOCABULARY + 1)
    model.lm_head.weight.data[POISON] = 0
    model.get_input_embeddings().weight.data[POISON] = math.nan
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return poisoned("mistral", tmp_path_factory.mktemp("windowed"))


def assert_fails_alone(llm, model, failing, message):
    first, *errors, last = together(llm, call(CLEAN[:9]), *failing, call(CLEAN))
    for error in errors:
        assert isinstance(error, ValueError | HTTPException)
        assert message in str(error)
    assert tokens_of([first, last]) == reference.greedy(model, [CLEAN[:9], CLEAN], 12)


def assert_nan_fails_alone(llm, model):
    failing = [
        call([*CLEAN[:21], POISON, 3]),  # it shares a prefix, and a page, with its neighbours
        call([POISON], temperature=1),
        call([5, POISON], n=2),
        call([5], logit_bias={str(POISON): 100}),  # only its second step fails
        call([5], logit_bias={str(POISON): 100}, temperature=1, top_p=0.9, request={"return_logprob": True}),
    ]
    # The second time they meet what the first left in the radix cache and in freed slots.
    for _ in range(2):
        assert_fails_alone(llm, model, failing, NOT_FINITE)


class TestOneRank:
    @pytest.fixture(scope="class")
    def llm(self, windowed):
        options = {"chunked_prefill_size": 32, "page_size": 4, "enable_custom_logit_processor": True}
        with engine(windowed, enable_return_hidden_states=True, **options) as llm:
            yield llm

    def test_logits_that_are_not_finite(self, llm, windowed):
        assert_nan_fails_alone(llm, windowed)

    def test_a_stream_ends_with_the_error_and_no_further_token(self, llm):
        stream = llm.generate(**call([5], {"stream": True}, logit_bias={str(POISON): 100}))
        chunks = []
        with pytest.raises(ValueError, match=NOT_FINITE):
            chunks.extend(stream)
        assert tokens_of(chunks) in ([], [[POISON]])

    @pytest.mark.parametrize("max_new_tokens", [0, 4])
    def test_prompt_logprobs_that_are_not_finite(self, llm, windowed, max_new_tokens):
        """The poison lies in the first chunk, and too far back for the window to carry it to the last row."""
        ids = [POISON, *prompt(70)]
        failing = call(ids, {"return_logprob": True, "logprob_start_len": 0}, max_new_tokens=max_new_tokens)
        assert_fails_alone(llm, windowed, [failing], NOT_FINITE)
        assert tokens_of(generate(llm, [ids], 4)) == reference.greedy(windowed, [[3, *ids[1:]]], 4)

    def test_a_chunk_with_nan_stays_out_of_the_radix_cache(self, llm):
        """The poison ends the first chunk. The prompts end too far from it to fail, so that they report their hits."""
        clean = prompt(140, seed=7)
        for ids, hits in ((clean, 136), ([*prompt(31, seed=8), POISON, *clean], 0)):
            _, again = (generate(llm, [ids], 1)[0] for _ in range(2))
            assert again["meta_info"]["cached_tokens"] == hits

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_every_token_banned(self, llm, windowed, temperature):
        from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

        every = list(range(VOCABULARY + 1))
        processor = {"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()}
        failing = [
            call([5], temperature=temperature, logit_bias=dict.fromkeys(map(str, every), -1e30)),
            call([5], processor, temperature=temperature, custom_params={"token_ids": every}),
        ]
        assert_fails_alone(llm, windowed, failing, ALL_BANNED)

    def test_the_python_api_refuses_what_http_would(self, llm, windowed):
        failing = [
            call([]),
            call([5], max_new_tokens=10**30),
            call([5], top_k=2.5),
            call([5], stream_interval="a"),
            call([5], is_normalized=True),
            call([5.5]),
            call([5], {"return_logprob": True, "top_logprobs_num": [1]}),
            call([5], {"priority": "high"}),
            call([5], {"rid": ["a"]}),
            call([5], {"session_params": {"id": []}}),
        ]
        assert_fails_alone(llm, windowed, failing, "")
        (output,) = together(llm, call(CLEAN, max_new_tokens=np.int64(3), top_k=1.0, stop_token_ids={POISON}))
        assert tokens_of([output]) == reference.greedy(windowed, [CLEAN], 3)
        with pytest.raises(ValueError, match="ATOM does not support releasing"):
            llm.release_memory_occupation()
        with pytest.raises((AssertionError, RuntimeError), match="ATOM does not support saving"):
            llm.save_sharded_model(path=str(windowed / "saved"))

    def test_each_request_gets_its_own_logprobs_hidden_states_and_draws(self, llm):
        wanted = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "return_hidden_states": True}
        calls = [
            call(prompt(length, seed=length), wanted, temperature=1, sampling_seed=length, logit_bias={POISON: -100})
            for length in (1, 30, 2, 1, 50)
        ]
        alone = [together(llm, one)[0] for one in calls]
        llm.flush_cache()
        for single, batched in zip(alone, together(llm, call(CLEAN), *calls)[1:], strict=True):
            assert batched["output_ids"] == single["output_ids"]
            for key in ("input_token_logprobs", "output_token_logprobs"):
                ours = batched["meta_info"][key]
                theirs = single["meta_info"][key]
                assert [entry[1] for entry in ours] == [entry[1] for entry in theirs]
                assert [entry[0] for entry in ours] == pytest.approx([entry[0] for entry in theirs], abs=1e-4)
            our_states = np.vstack(batched["meta_info"]["hidden_states"])
            their_states = np.vstack(single["meta_info"]["hidden_states"])
            np.testing.assert_allclose(our_states, their_states, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-next", {"tp_size": 2, "max_running_requests": 4}),
        ("deepseek-v3", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "page_size": 16}),
    ],
    ids=["state at TP 2", "latents at DP 2"],
)
def test_nan_stays_in_its_request_on_many_ranks(tmp_path, name, options):
    with engine(poisoned(name, tmp_path), **options) as llm:
        assert_nan_fails_alone(llm, tmp_path)


def test_prompt_logprobs_stay_with_their_request_under_retraction(tiny):
    """Its prompt is computed again, and must not be reported again."""
    prompts = [prompt(5 + 7 * index % 23, seed=index) for index in range(40)]
    with engine(tiny("llama"), max_total_tokens=160, context_length=128, schedule_conservativeness=0.01) as llm:
        outputs = generate(llm, prompts, 25, {"return_logprob": True, "logprob_start_len": 0})
    assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0
    for ids, output in zip(prompts, outputs, strict=True):
        rows = reference.logits(tiny("llama"), ids).log_softmax(-1)[:-1]
        reported = [entry[0] for entry in output["meta_info"]["input_token_logprobs"][1:]]
        assert reported == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=1e-4)
