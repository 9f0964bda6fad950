"""The real model in a real engine, in float32, with small steps and a cache small enough to preempt."""

import os

import pytest
import torch

from atom_core import backbone
from atom_vllm.admission import LONGEST_LISTS
from tests.support.models import reference
from tests.support.models.reference import PASSAGE, REAL_MODEL
from tests.support.vllm.engines import engine, generate, metric, tokens_of

pytestmark = pytest.mark.every_version

PROMPT = reference.tokenizer().encode("My favourite animal is the")


@pytest.fixture(scope="module")
def llm():
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 48, "block_size": 16, "num_gpu_blocks_override": 24}
    with engine(REAL_MODEL, disable_log_stats=False, **options) as llm:
        yield llm


def test_the_model_is_atoms_and_nothing_is_interpreted(llm):
    (model,) = llm.apply_model(lambda model: model)
    classes = {type(module) for module in model.core.modules()} - {torch.nn.ModuleList, torch.nn.ModuleDict}
    assert {cls.__module__.split(".")[0] for cls in classes} == {"atom_core"}
    assert model.core.context.kernels.name == "cpu"
    assert backbone.current().host == "vllm"
    assert "TRITON_INTERPRET" not in os.environ


def test_greedy_tokens_cold_and_after_a_prefix_hit(llm):
    prompts = reference.mixed_prompts()
    expected = reference.greedy(REAL_MODEL, prompts, 24)
    assert tokens_of(generate(llm, prompts, temperature=0, max_tokens=24)) == expected
    again = generate(llm, prompts, temperature=0, max_tokens=24)
    assert tokens_of(again) == expected
    assert again[-1].num_cached_tokens >= 96


def test_preemption_changes_nothing(llm):
    words = reference.tokenizer().encode(PASSAGE)
    prompts = [words[start : start + 30] for start in range(0, 80, 10)]
    sampling = {
        "temperature": 0,
        "max_tokens": 40,
        "ignore_eos": True,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
    }
    alone = [tokens_of(generate(llm, [prompt], **sampling))[0] for prompt in prompts]
    before = metric(llm, "vllm:num_preemptions")
    assert tokens_of(generate(llm, prompts, **sampling)) == alone
    assert metric(llm, "vllm:num_preemptions") > before


def test_logprobs_and_prompt_logprobs(llm):
    prompt = reference.tokenizer().encode(PASSAGE)[5:75]
    (output,) = generate(llm, [prompt], max_tokens=4, seed=1, logprobs=3, prompt_logprobs=2)
    tokens = prompt + list(output.outputs[0].token_ids)
    expected = reference.logits(REAL_MODEL, tokens).log_softmax(-1)
    reported = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    for token, entries, row in zip(tokens[1:], reported, expected[:-1], strict=True):
        assert {token, *row.topk(2).indices.tolist()} <= set(entries)
        assert [entry.logprob for entry in entries.values()] == pytest.approx(row[list(entries)].tolist(), abs=2e-4)
        assert (row > row[token] + 4e-4).sum() < entries[token].rank <= (row >= row[token] - 4e-4).sum()


def test_seeds_and_n(llm):
    def sample(prompts, seed):
        return tokens_of(generate(llm, prompts, seed=seed, n=3, max_tokens=10, ignore_eos=True))

    first = sample([PROMPT], 7)
    assert len({tuple(tokens) for tokens in first}) == 3
    assert sample([PROMPT[:2], PROMPT], 7)[3:] == first
    assert sample([PROMPT], -70) != first


def test_repetition_penalty_is_transformers(llm):
    prompt = reference.tokenizer().encode("one two one two one two one")
    expected = reference.load(REAL_MODEL).generate(torch.tensor([prompt]), max_new_tokens=8, repetition_penalty=1.8)
    actual = tokens_of(generate(llm, [prompt], temperature=0, max_tokens=8, repetition_penalty=1.8))
    assert actual == expected[:, len(prompt) :].tolist() != reference.greedy(REAL_MODEL, [prompt], 8)


def test_parameters_that_steer_or_stop(llm):
    def greedy(**sampling):
        return generate(llm, [PROMPT], temperature=0, max_tokens=8, **sampling)[0].outputs[0]

    plain = greedy()
    before = plain.text[: plain.text.index("The")]
    assert greedy(stop=["The"]).text == before
    banned = greedy(bad_words=["The"]).text
    assert banned.startswith(before)
    assert "The" not in banned.split()
    assert set(greedy(allowed_token_ids=[100, 200]).token_ids) <= {100, 200}
    assert set(greedy(logit_bias={300: 100}).token_ids) == {300}
    assert len(greedy(logit_bias={reference.tokenizer().eos_token_id: 100}, min_tokens=5).token_ids) == 6
    assert {5, 6} <= set(greedy(logprob_token_ids=[5, 6], logprobs=2).logprobs[0])


def test_the_longest_lists_that_are_let_through_work(llm):
    ids = {name: list(range(10, 10 + longest)) for name, longest in LONGEST_LISTS.items()}
    ids["logit_bias"] = dict.fromkeys(ids["logit_bias"], 1.0)
    assert len(tokens_of(generate(llm, [PROMPT], min_tokens=2, max_tokens=2, seed=2**63 - 1, **ids))[0]) == 2


@pytest.mark.parametrize(("prompt", "seed"), [([-1, 3], 0), ([49152], 0), ([3], 2**63)])
def test_a_request_that_would_end_the_engine_is_refused(llm, prompt, seed):
    from vllm.exceptions import VLLMValidationError

    with pytest.raises(VLLMValidationError, match=r"vocabulary|seed"):
        generate(llm, [prompt], seed=seed)
    assert tokens_of(generate(llm, [PROMPT], max_tokens=1))
