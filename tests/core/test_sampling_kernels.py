"""The sampler's ops against their definitions, and those against transformers' logits processors."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation

from atom_core.runtime.sampling import TOP, UNUSED, Fault, Logprobs, Sampling, ThinkingBudget
from atom_core.runtime.state import StatePlan
from tests.support.kernels.tensors import REFERENCE
from tests.support.strategies import seeds

_FEW = st.integers(-1, 6)
"""Ids that often meet. Some lie outside a vocabulary."""
_WORDS = st.lists(st.integers(0, 4), min_size=1, max_size=3)
_SIZES = st.integers(1, 40) | st.sampled_from([255, 257, 3001])
_RULES = st.builds(
    Sampling,
    allowed_tokens=st.just(()) | st.lists(_FEW, max_size=4),
    logit_bias=st.dictionaries(_FEW, st.sampled_from([-math.inf, -3.5, 2.0]), max_size=3),
    repetition_penalty=st.sampled_from([1, 0.5, 1.25]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    presence_penalty=st.sampled_from([0, -0.25]),
    min_tokens=st.integers(0, 12),
    stop_tokens=st.lists(_FEW, max_size=5),
    bad_words=st.lists(_WORDS, max_size=3),
    thinking_budget=st.none() | st.builds(ThinkingBudget, st.integers(0, 3), _WORDS, _WORDS, _WORDS),
    temperature=st.sampled_from([0, 0.3, 1, 2.5]),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    top_k=st.sampled_from([0, 0, 1, 5, 300, 10**6]),
    top_p=st.sampled_from([1, 1, 1e-9, 0.37, 0.91]),
    seed=st.integers(-(2**63), 2**63 - 1),
    penalizes_prompt=st.booleans(),
    bias_last=st.booleans(),
    top_p_first=st.booleans(),
    stops_if_forced=st.booleans(),
)


def sample(kernels, logits, samplings, histories=None, num_prompt_tokens=1, masks=None, banned=None):
    """The tokens, and the scores at each stage."""
    ops = kernels.sampling
    histories = histories or [[0]] * len(samplings)
    plan = ops.new_plan()
    rows = zip(samplings, histories, strict=True)
    plan.update([ops.rules(sampling, torch.tensor(ids).int(), num_prompt_tokens) for sampling, ids in rows])
    lengths = torch.tensor(list(map(len, histories)))
    tokens = torch.empty_like(lengths)
    scores = logits.clone()
    raw, tempered = torch.zeros(2, *logits.shape)
    ops.apply_rules(tokens, scores, plan, lengths, masks, banned, raw)
    ops.choose(tokens, scores, plan, lengths, tempered)
    return tokens, raw, tempered, scores


def draws(kernels, scores, sampling, count):
    """At successive positions."""
    ops = kernels.sampling
    plan = ops.new_plan()
    plan.update([ops.rules(sampling, torch.zeros(count, dtype=torch.int32), 1)] * 100)
    tokens = torch.zeros(count, dtype=torch.int64)
    for piece, lengths in zip(tokens.split(100), torch.arange(1, count + 1).split(100), strict=True):
        ops.choose(piece, scores.repeat(100, 1), plan, lengths)
    return tokens


@given(samplings=st.lists(_RULES, min_size=1, max_size=4), size=_SIZES, has_masks=st.booleans(), seed=seeds)
def test_rules_and_choices(cpu, samplings, size, has_masks, seed):
    random = np.random.default_rng(seed)
    logits = torch.from_numpy(random.normal(0, 3, (len(samplings), size))).float()
    histories = [random.integers(-1, 5, random.integers(1, 20)).tolist() for _ in samplings]
    masks = torch.from_numpy(random.integers(-(2**31), 2**31, (len(samplings), -(-size // 32)))).int()
    extras = {"masks": masks, "banned": torch.tensor([2, size])} if has_masks else {}
    actual, expected = (sample(kernels, logits, samplings, histories, 4, **extras) for kernels in (cpu, REFERENCE))
    assert actual[0].tolist() == expected[0].tolist()
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        torch.testing.assert_close(ours[actual[0] >= 0], theirs[actual[0] >= 0])


@given(seed=seeds, top_k=st.sampled_from([7, 50]), top_p=st.sampled_from([0.5, 0.93]))
def test_the_definitions_are_those_of_transformers(seed, top_k, top_p):
    logits = 3 * torch.randn(1, 200, generator=torch.Generator().manual_seed(seed))
    history = [*logits[0].topk(6).indices.tolist(), 9]
    banned_next = int(logits[0].topk(8).indices[-1])
    sampling = Sampling(
        logit_bias={3: 4.0},
        repetition_penalty=1.3,
        min_tokens=9,
        stop_tokens=history[:1],
        bad_words=[[9, banned_next]],
        temperature=0.8,
        min_p=0.01,
        top_k=top_k,
        top_p=top_p,
    )
    processors = [
        generation.SequenceBiasLogitsProcessor([[[3], 4.0]]),
        generation.RepetitionPenaltyLogitsProcessor(1.3),
        generation.MinNewTokensLengthLogitsProcessor(2, 9, history[:1]),
        generation.NoBadWordsLogitsProcessor([[9, banned_next]]),
        generation.TemperatureLogitsWarper(0.8),
        generation.MinPLogitsWarper(0.01),
        generation.TopKLogitsWarper(top_k),
        generation.TopPLogitsWarper(top_p),
    ]
    expected = generation.LogitsProcessorList(processors)(torch.tensor([history]), logits.clone())
    torch.testing.assert_close(sample(REFERENCE, logits, [sampling], [history], 2)[-1], expected)


@pytest.mark.parametrize("top_k", [1, 3, 500, 149_000])
@pytest.mark.parametrize("levels", [1, 4, 10**6])
def test_top_k_keeps_exactly_k_however_many_tie(cpu, top_k, levels):
    logits = torch.randint(levels, (1, 150_001), generator=torch.Generator().manual_seed(0)) / levels
    *_, scores = sample(cpu, logits, [Sampling(temperature=1, top_k=top_k)])
    expected = logits[0].argsort(descending=True, stable=True)[:top_k]
    assert scores[0].isfinite().nonzero()[:, 0].tolist() == sorted(expected.tolist())


@pytest.mark.parametrize("spread", [0.01, 1, 8])
def test_top_p_on_a_large_vocabulary(cpu, spread):
    logits = spread * torch.randn(1, 150_001, generator=torch.Generator().manual_seed(0))
    *_, scores = sample(cpu, logits, [Sampling(temperature=1, top_p=0.9)])
    is_kept = scores[0].isfinite()
    kept = logits[0].double().softmax(0)[is_kept]
    assert logits[0, is_kept].min() >= logits[0, ~is_kept].max()
    assert kept.sum() - kept.min() - 1e-5 < 0.9 < kept.sum() + 1e-5


def test_draws_at_successive_positions_are_independent_and_fair(cpu):
    probabilities = {0: 0.3, 1: 0.05, 255: 0.1, 256: 0.15, 30_000: 0.25, 49_999: 0.15}
    scores = torch.full((50_000,), -torch.inf)
    scores[list(probabilities)] = torch.tensor(list(probabilities.values())).log() + 40
    count = 4000
    tokens = draws(cpu, scores, Sampling(temperature=1, seed=-3), count)

    assert set(tokens.tolist()) == set(probabilities)
    repeats = sum(p * p for p in probabilities.values())
    for happened, p in [
        *((tokens == token, p) for token, p in probabilities.items()),
        (tokens[1:] == tokens[:-1], repeats),
    ]:
        assert abs(happened.float().mean() - p) < 4 * (p * (1 - p) / count) ** 0.5


def test_each_fault_stays_in_its_row(cpu):
    cases = [
        (math.nan, Sampling(allowed_tokens=[1]), Fault.NOT_FINITE),
        (-math.inf, Sampling(), Fault.NOT_FINITE),
        (9.0, Sampling(), 36),
        (0.0, Sampling(allowed_tokens=[1], min_tokens=1, stop_tokens=[1]), Fault.ALL_BANNED),
        (0.0, Sampling(allowed_tokens=[1], min_tokens=1, stop_tokens=[1], stops_if_forced=True), 1),
        (0.0, Sampling(logit_bias=dict.fromkeys(range(37), -1e9), temperature=1), Fault.ALL_BANNED),
        (0.0, Sampling(logit_bias={5: 3e38}), 5),
        (0.0, Sampling(logit_bias={5: 3e38}, temperature=0.5), Fault.OVERFLOW),
        (0.0, Sampling(allowed_tokens=[1], logit_bias={5: math.inf}), Fault.OVERFLOW),
    ]
    last_logits, samplings, expected = zip(*cases, strict=True)
    logits = torch.zeros(len(cases), 37)
    logits[:, -1] = torch.tensor(last_logits)
    for kernels in (cpu, REFERENCE):
        assert sample(kernels, logits, samplings)[0].tolist() == list(expected)


@given(size=_SIZES, num_top=st.integers(0, 400), as_logits=st.booleans(), seed=seeds)
def test_logprobs(cpu, size, num_top, as_logits, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = (4 * torch.randn(4, size, generator=generator)).round()
    scores[1, 3:] = -math.inf
    scores[2, -1] = math.nan
    tokens = torch.tensor([size - 1, 0, 0, Fault.ALL_BANNED])
    asked = torch.tensor([size // 2, *[TOP] * min(num_top, size), UNUSED]).int().repeat(4, 1)

    def run(kernels):
        shape = (4, 1 + asked.shape[1])
        out = Logprobs(torch.empty(shape).int(), torch.empty(shape), torch.empty(4).int())
        kernels.sampling.logprobs(out, scores, tokens, asked, as_logits)
        return out

    actual = run(cpu)
    torch.testing.assert_close(actual, run(REFERENCE), equal_nan=True)
    expected = scores[:2] if as_logits else scores[:2].log_softmax(1)
    torch.testing.assert_close(actual.values[:2, 2:-1], expected.topk(min(num_top, size)).values)


@given(cap=st.sampled_from([0.0, 30.0]), factor=st.sampled_from([1.0, 0.125]), size=st.sampled_from([3, 40_001]))
def test_scale_logits(cpu, cap, factor, size):
    actual = 40 * torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    actual[1, -1] = math.inf
    expected = actual.clone()
    cpu.scale_logits(actual, cap, factor)
    REFERENCE.scale_logits(expected, cap, factor)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not actual[1, -1].isfinite()


@given(steps=st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=5), min_size=2, max_size=2))
def test_the_plan_of_recurrent_state(cpu, steps):
    actual, expected = (StatePlan(8, 4, torch.device("cpu")) for _ in range(2))
    for lengths in steps:
        page_table = torch.arange(3 * len(lengths)).view(-1, 3)
        cpu.plan_decode(actual, torch.tensor(lengths), torch.arange(len(lengths) + 1), page_table, 4)
        REFERENCE.plan_decode(expected, torch.tensor(lengths), torch.arange(len(lengths) + 1), page_table, 4)
        assert actual.segments.equal(expected.segments)


def test_what_would_touch_other_memory_raises(cpu):
    ops = cpu.sampling
    plan = ops.new_plan()
    plan.update([ops.rules(Sampling(), torch.zeros(3, dtype=torch.int32), 1)])
    one = torch.ones(1, dtype=torch.int64)
    out = Logprobs(torch.empty(1, 2).int(), torch.empty(1, 2), torch.empty(1).int())
    attention = cpu.attention_plan(2, 1, 4, None)
    for call, cause in [
        (lambda: ops.choose(one.clone(), torch.zeros(1, 5), plan, 4 * one), "has no 4 tokens"),
        (lambda: ops.choose(one.repeat(2), torch.zeros(2, 5), plan, one.repeat(2)), "2 rows"),
        (lambda: ops.apply_rules(one.clone(), torch.zeros(1, 40), plan, one, torch.zeros(1, 1).int()), "masks"),
        (lambda: ops.logprobs(out, torch.zeros(1, 5), one, torch.tensor([[5]])), "outside the vocabulary"),
        (lambda: plan.update([REFERENCE.sampling.rules(Sampling(), one, 1)]), "another back end"),
        (lambda: cpu.plan_decode(attention, 5 * one, torch.arange(2), one[None], 4), "no page for position 4"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
