"""The real model in a real engine, in float32, with small steps and a cache small enough to preempt."""

import collections
import json
import os

import pytest
import torch

from atom_core import backbone
from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import (
    assert_like_transformers,
    assert_tokens,
    logprobs_after,
)
from tests.support.hosts.interface import tokens_of
from tests.support.models import (
    reference,
)
from tests.support.models.reference import PASSAGE, REAL_MODEL

pytestmark = pytest.mark.every_version_on("vllm")

PROMPT = reference.tokenizer().encode("My favourite animal is the")
WORDS = reference.tokenizer().encode(PASSAGE)
CROWD = [WORDS[start : start + 30] for start in range(0, 80, 10)]
REPETITIVE = reference.tokenizer().encode("one two one two one two one")
VOCABULARY = 49152


@pytest.fixture(scope="module")
def llm():
    tight = {
        "vllm": {"max_num_seqs": 48, "block_size": 16, "num_gpu_blocks_override": 24},
        "sglang": {"max_total_tokens": 384, "schedule_conservativeness": 0.1},
    }
    with host.engine(REAL_MODEL, tokenizer=True, step_tokens=48, **tight) as llm:
        yield llm


def greedy(llm, max_tokens=8, **sampling):
    return llm.generate([PROMPT], max_tokens, **sampling)[0]


@pytest.mark.only_on("vllm")
def test_the_model_is_atoms_and_nothing_is_interpreted(llm):
    (model,) = llm.native.apply_model(lambda model: model)
    classes = {type(module) for module in model.core.modules()} - {torch.nn.ModuleList, torch.nn.ModuleDict}
    assert {cls.__module__.split(".")[0] for cls in classes} == {"atom_core"}
    assert model.core.context.kernels.name == "cpu"
    assert backbone.current().host == "vllm"
    assert "TRITON_INTERPRET" not in os.environ


def test_greedy_tokens_and_logprobs_cold_and_after_a_prefix_hit(llm):
    assert_like_transformers(llm, REAL_MODEL, reference.mixed_prompts(), 24, min_cached=96)


@pytest.mark.slow
def test_preemption_changes_nothing(llm):
    before = llm.counts()
    assert_tokens(llm, REAL_MODEL, CROWD, 40)
    assert (llm.counts() - before).preemptions > 0


@pytest.mark.slow_on("sglang")
def test_preemption_changes_no_penalty(llm):
    sampling = {"ignore_eos": True, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
    alone = [llm.generate([ids], 40, **sampling)[0].tokens for ids in CROWD]
    before = llm.counts()
    assert tokens_of(llm.generate(CROWD, 40, **sampling)) == alone
    if HOST == "vllm":  # SGLang leaves room for all the tokens of a request that ignores the end
        assert (llm.counts() - before).preemptions > 0


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 1}], ids=["greedy", "drawn"])
def test_logprobs_and_prompt_logprobs(llm, sampling):
    ids = WORDS[5:75]
    (output,) = llm.generate([ids], 4, logprobs=3, prompt_logprobs=2, **sampling)
    tokens = ids[1:] + output.tokens
    rows = logprobs_after(REAL_MODEL, ids[:1], tokens)
    expected = rows[range(len(rows)), tokens].tolist()
    assert output.prompt_logprobs + output.logprobs == pytest.approx(expected, abs=per_host(vllm=2e-4, sglang=1e-4))
    for reported, row in zip(output.prompt_top_logprobs + output.top_logprobs, rows, strict=True):
        best = row.topk(2).indices.tolist()
        assert sorted(reported, key=reported.get, reverse=True)[:2] == best
        assert list(reported.values()) == pytest.approx(row[list(reported)].tolist(), abs=2e-4)
        if HOST == "sglang":  # vLLM puts the chosen token first
            assert list(reported)[:2] == best
    if HOST == "vllm":
        reported = [*output.native.prompt_logprobs[1:], *output.native.outputs[0].logprobs]
        for token, entries, row in zip(tokens, reported, rows, strict=True):
            assert (row > row[token] + 4e-4).sum() < entries[token].rank <= (row >= row[token] - 4e-4).sum()


def test_seeds_and_n(llm):
    def sample(prompts, seed):
        return tokens_of(llm.generate(prompts, 10, temperature=1, seed=seed, n=3, ignore_eos=True))

    first = sample([PROMPT], 7)
    assert len({tuple(tokens) for tokens in first}) == 3
    assert sample([PROMPT], 7) == first
    assert sample([PROMPT[:2], PROMPT], 7)[3:] == first
    assert sample([PROMPT], 70) != first != sample([PROMPT], -70)


@pytest.mark.only_on("vllm")
def test_a_repetition_penalty_counts_the_prompt_as_transformers_does(llm):
    expected = reference.load(REAL_MODEL).generate(torch.tensor([REPETITIVE]), max_new_tokens=8, repetition_penalty=1.8)
    actual = tokens_of(llm.generate([REPETITIVE], 8, repetition_penalty=1.8))
    assert actual == expected[:, len(REPETITIVE) :].tolist() != reference.greedy(REAL_MODEL, [REPETITIVE], 8)


@pytest.mark.parametrize(
    "name",
    [pytest.param("repetition_penalty", marks=pytest.mark.only_on("sglang")), "frequency_penalty", "presence_penalty"],
)
def test_penalties_that_count_the_generated_tokens(llm, name):
    """SGLang reports the logprobs after the penalties, and vLLM those before."""
    (output,) = llm.generate([REPETITIVE], 8, logprobs=0, **{name: 2.0})
    tokens = output.tokens
    raw = reference.logits(REAL_MODEL, REPETITIVE + tokens)[len(REPETITIVE) - 1 : -1]
    penalized = raw.clone()
    for step, row in enumerate(penalized):
        for token, count in collections.Counter(tokens[:step]).items():
            if name == "repetition_penalty":
                row[token] = min(row[token] / 2, row[token] * 2)
            else:
                row[token] -= 2 * (count if name == "frequency_penalty" else 1)
    assert tokens == penalized.argmax(-1).tolist()
    rows = per_host(vllm=raw, sglang=penalized).log_softmax(-1)
    assert output.logprobs == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=1e-4)


def test_parameters_that_steer_or_stop(llm):
    plain = greedy(llm).text
    assert greedy(llm, stop=["The"]).text == plain[: plain.index("The")]
    assert set(greedy(llm, logit_bias={300: 100}).tokens) == {300}
    towards_the_end = {reference.tokenizer().eos_token_id: 100}
    assert len(greedy(llm, logit_bias=towards_the_end).tokens) == 1
    assert len(greedy(llm, logit_bias=towards_the_end, min_tokens=5).tokens) == 6
    assert greedy(llm, regex="(cat|dog)").text in ("cat", "dog")
    assert isinstance(json.loads(greedy(llm, 20, json_schema='{"type": "boolean"}').text), bool)


@pytest.mark.only_on("vllm")
def test_lists_of_words_and_tokens(llm):
    plain = greedy(llm).text
    banned = greedy(llm, bad_words=["The"]).text
    assert banned.startswith(plain[: plain.index("The")])
    assert "The" not in banned.split()
    assert set(greedy(llm, allowed_token_ids=[100, 200]).tokens) <= {100, 200}
    assert {5, 6} <= set(greedy(llm, logprob_token_ids=[5, 6], logprobs=2).top_logprobs[0])


@pytest.mark.only_on("vllm")
def test_the_longest_lists_that_are_let_through_work(llm):
    from atom_vllm.guards.admission import LONGEST_LISTS

    ids = {name: list(range(10, 10 + longest)) for name, longest in LONGEST_LISTS.items()}
    ids["logit_bias"] = dict.fromkeys(ids["logit_bias"], 1.0)
    assert len(greedy(llm, 2, temperature=1, min_tokens=2, seed=2**63 - 1, **ids).tokens) == 2


@pytest.mark.parametrize(
    ("ids", "sampling"),
    [
        ([-1, 3], {}),
        ([VOCABULARY], {}),
        ([3], {"seed": per_host(vllm=2**63, sglang=2**64), "temperature": per_host(vllm=1, sglang=0)}),
        ([3], {"stop_token_ids": [VOCABULARY], "min_tokens": 1}),
        ([3], {"logprobs": 1, "logprob_token_ids": per_host(vllm=[VOCABULARY], sglang=[[VOCABULARY]])}),
        pytest.param([3], {"logprobs": 50000}, marks=pytest.mark.only_on("sglang")),  # vLLM has --max-logprobs
    ],
    ids=["negative id", "large id", "seed", "stop token", "logprob of a token", "too many logprobs"],
)
def test_a_request_that_would_end_the_engine_is_refused(llm, ids, sampling):
    with pytest.raises(host.RequestError, match=per_host(vllm="[Vv]ocabulary|seed", sglang="vocab|seed")):
        llm.generate([ids], 2, **sampling)
    assert greedy(llm, 1).tokens
