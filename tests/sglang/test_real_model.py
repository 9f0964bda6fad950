"""The real model in a real engine, in float32, with small steps and a pool small enough to retract."""

import collections
import json

import pytest

from tests.support.models import reference
from tests.support.models.reference import PASSAGE, REAL_MODEL
from tests.support.sglang.engines import assert_like_transformers, engine, generate, tokens_of

PROMPT = reference.tokenizer().encode("My favourite animal is the")


@pytest.fixture(scope="module")
def llm():
    options = {"chunked_prefill_size": 48, "max_total_tokens": 384, "schedule_conservativeness": 0.1}
    with engine(REAL_MODEL, skip_tokenizer_init=False, **options) as llm:
        yield llm


def test_greedy_tokens_and_logprobs_cold_and_after_a_radix_hit(llm):
    assert not llm.get_server_info()["disable_overlap_schedule"]
    assert_like_transformers(llm, REAL_MODEL, reference.mixed_prompts(), 24)


@pytest.mark.slow
def test_retraction_changes_nothing(llm):
    words = reference.tokenizer().encode(PASSAGE)
    prompts = [words[start : start + 30] for start in range(0, 80, 10)]
    expected = reference.greedy(REAL_MODEL, prompts, 40)
    outputs = generate(llm, prompts, 40)
    assert tokens_of(outputs) == expected
    assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0


def test_prompt_logprobs_and_top_logprobs(llm):
    prompt = reference.tokenizer().encode(PASSAGE)[5:75]
    (output,) = generate(llm, [prompt], 4, {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2})
    tokens = prompt + output["output_ids"]
    info = output["meta_info"]
    expected = reference.logits(REAL_MODEL, tokens).log_softmax(-1)[:-1]
    chosen = [entry[0] for entry in info["input_token_logprobs"][1:] + info["output_token_logprobs"]]
    assert chosen == pytest.approx(expected[range(len(expected)), tokens[1:]].tolist(), abs=1e-4)
    top = [[entry[1] for entry in row] for row in info["input_top_logprobs"][1:] + info["output_top_logprobs"]]
    assert top == expected.topk(2).indices.tolist()


def test_seeds_and_n(llm):
    def sample(seed):
        return tokens_of(generate(llm, [PROMPT], 10, temperature=1, sampling_seed=seed, n=3, ignore_eos=True))

    first = sample(7)
    assert len({tuple(tokens) for tokens in first}) == 3
    assert sample(7) == first != sample(70)


@pytest.mark.parametrize("name", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_penalties(llm, name):
    prompt = reference.tokenizer().encode("one two one two one two one")
    (output,) = generate(llm, [prompt], 8, {"return_logprob": True}, **{name: 2.0})
    tokens = output["output_ids"]
    rows = reference.logits(REAL_MODEL, prompt + tokens)[len(prompt) - 1 : -1].clone()
    for step, row in enumerate(rows):
        for token, count in collections.Counter(tokens[:step]).items():
            if name == "repetition_penalty":
                row[token] = min(row[token] / 2, row[token] * 2)
            else:
                row[token] -= 2 * (count if name == "frequency_penalty" else 1)
    assert tokens == rows.argmax(-1).tolist()
    reported = [entry[0] for entry in output["meta_info"]["output_token_logprobs"]]
    assert reported == pytest.approx(rows.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


def test_parameters_that_steer_or_stop(llm):
    def greedy(max_tokens=8, **sampling):
        return generate(llm, [PROMPT], max_tokens, **sampling)[0]

    plain = greedy()["text"]
    assert greedy(stop=["The"])["text"] == plain[: plain.index("The")]
    assert set(greedy(logit_bias={"300": 100})["output_ids"]) == {300}
    end = str(reference.tokenizer().eos_token_id)
    assert len(greedy(logit_bias={end: 100})["output_ids"]) == 1
    assert len(greedy(logit_bias={end: 100}, min_new_tokens=5)["output_ids"]) > 5
    assert greedy(regex="(cat|dog)")["text"] in ("cat", "dog")
    assert isinstance(json.loads(greedy(20, json_schema='{"type": "boolean"}')["text"]), bool)


@pytest.mark.parametrize(
    ("prompt", "request_options", "sampling"),
    [
        ([-1, 3], {}, {}),
        ([49152], {}, {}),
        ([3], {}, {"stop_token_ids": [49152], "min_new_tokens": 1}),
        ([3], {}, {"sampling_seed": 2**64}),
        ([3], {"return_logprob": True, "top_logprobs_num": 50000}, {}),
        ([3], {"return_logprob": True, "token_ids_logprob": [[49152]]}, {}),
    ],
)
def test_a_request_that_would_end_the_engine_is_refused(llm, prompt, request_options, sampling):
    with pytest.raises(ValueError, match=r"vocab|seed"):
        generate(llm, [prompt], 2, request_options, **sampling)
    assert tokens_of(generate(llm, [PROMPT], 1))
