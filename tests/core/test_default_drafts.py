"""The drafts that bursts make of their own accord."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.decoding import loop as loop_module
from atom_core.decoding.default_drafts import DefaultDrafts
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Request, Work
from atom_core.hosting.loader import default_speculation
from atom_core.hosting.source import Source
from atom_core.runtime.grammar import Walk
from atom_core.runtime.sampling import Sampling
from atom_core.speculation import choices as choices_module
from atom_core.speculation import speculator as speculator_module
from atom_core.speculation.choices import Choices, Likeliest
from atom_core.speculation.policy import Rests
from atom_core.speculation.records import DEFAULT_HEAD
from atom_core.standalone.pages import PagePool
from tests.support.core import drafting
from tests.support.models import heads, reference
from tests.support.models.checkpoints import prompt

NEW_TOKENS = 40
VARIED = Sampling(presence_penalty=100)
"""So that no token comes twice."""


class Host:
    """Serves one request at a time, and counts the model's passes."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(loop_module, "BURST_SECONDS", math.inf)
        self.model = Runner(folder, torch.float32).model
        self.pool = PagePool(self.model, 8, 16, state_by_page=True)
        self.loop = DecodeLoop(self.model, self.pool.groups)
        self.passes = 0
        run = self.model.replays.run

        def counted(*arguments, **options):
            self.passes += 1
            return run(*arguments, **options)

        monkeypatch.setattr(self.model.replays, "run", counted)

    def answer(self, grammar=None, **fields):
        ids = prompt(9)
        request = Request(ids, 9, 9 + NEW_TOKENS, [range(8)] * len(self.pool.groups), **{"sampling": VARIED} | fields)
        self.passes = 0
        tokens = []
        while len(tokens) < NEW_TOKENS and not set(tokens) & set(request.stop_tokens):
            masks = grammar and [grammar.mask()]
            work = Work(request, request.length - request.num_computed, masks=masks, grammar=grammar)
            (outcome,) = self.loop.step([work], may_burst=True)
            assert not grammar or grammar.tokens == tokens
            tokens += outcome.tokens
            if grammar:
                grammar.tokens += outcome.tokens
        return tokens


class Spelling:
    """A grammar that leaves the first of every five tokens free, and forces the others."""

    def __init__(self, vocab_size):
        self.tokens = []
        self._vocab_size = vocab_size

    def mask(self):
        place = len(self.tokens)
        allowed = np.full(-(-self._vocab_size // 32) * 32, place % 5 == 0)
        allowed[10 + place] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def accept(self, token):
        self.tokens.append(token)
        return True

    def roll_back(self, count):
        del self.tokens[-count:]


@pytest.mark.parametrize("name", ["llama", "qwen3-next"])
def test_what_a_request_teaches_stays_within_its_scope(tiny, monkeypatch, name):
    host = Host(tiny(name), monkeypatch)
    first = host.answer(scope="ours")
    untaught = host.passes
    assert untaught > NEW_TOKENS - 9
    assert (host.answer(scope="theirs"), host.passes) == (first, untaught)
    for _ in range(2):
        assert (host.answer(), host.passes) == (first, untaught)
    assert host.answer(scope="ours") == first
    assert host.passes <= 5
    assert host.answer(scope="ours", stop_tokens={first[7]}) == first[:8]


def test_they_can_be_turned_off(tiny, monkeypatch):
    monkeypatch.setenv("ATOM_DRAFTS", "0")
    host = Host(tiny("llama"), monkeypatch)
    assert host.answer(scope="ours") == host.answer(scope="ours")
    assert host.passes == NEW_TOKENS


def test_what_a_grammar_forces_takes_no_pass_of_its_own(tiny, monkeypatch):
    host = Host(tiny("llama"), monkeypatch)
    tokens = host.answer(Spelling(host.model.vocab_size))
    assert host.passes <= 2 + NEW_TOKENS // 5
    assert all(token == 10 + place for place, token in enumerate(tokens) if place % 5)
    monkeypatch.setenv("ATOM_DRAFTS", "0")
    assert Host(tiny("llama"), monkeypatch).answer(Spelling(host.model.vocab_size)) == tokens


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_an_mtp_head_drafts_what_no_guess_could(tmp_path, monkeypatch, name):
    monkeypatch.setattr(loop_module, "BURST_SECONDS", math.inf)
    folder = heads.WithHead(name).learn_to_count().save(tmp_path)
    host = drafting.Host(folder, DEFAULT_HEAD)
    loop = DecodeLoop(host.model, host.pool.groups, speculator=host.speculator)
    commits = []
    commit = host.speculator.commit
    monkeypatch.setattr(host.speculator, "commit", lambda verified: commits.append(commit(verified)))
    ids = heads.COUNTING[0]
    request = Request(ids, len(ids), len(ids) + 17, [range(16)] * len(host.pool.groups), sampling=Sampling())
    (first,) = loop.step([Work(request, len(ids))], may_burst=True)
    (others,) = loop.step([Work(request, 1)], may_burst=True)
    assert [first.tokens + others.tokens] == reference.greedy(folder, [ids], 17)
    assert len(commits) <= 8

    # A request that resumes in that row, with all but its newest token cached, is not drafted from the row's state.
    resumed = Request([*ids, *first.tokens], len(ids), len(ids) + 5, request.pages, len(ids), sampling=Sampling())
    monkeypatch.setattr(loop_module, "BURST_SECONDS", 0)
    monkeypatch.setattr(host.speculator, "propose", None)
    assert loop.step([Work(resumed, 1)], may_burst=True)[0].tokens


class HeadHost:
    """Serves one request with a default head, on a clock by which every pass of the model costs the same."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.delenv("ATOM_FIXED_DRAFTS")
        monkeypatch.setattr(loop_module, "BURST_SECONDS", math.inf)
        self.host = drafting.Host(folder, DEFAULT_HEAD)
        self.loop = DecodeLoop(self.host.model, self.host.pool.groups, speculator=self.host.speculator)
        for tensor in (one for name in self.host.model.draft_cache_specs for one in self.host.model.bound_caches[name]):
            tensor.fill_(math.nan)
        self.passes = self.followed = 0
        clock = SimpleNamespace(perf_counter=lambda: 0.02 * self.passes)
        monkeypatch.setattr(loop_module, "time", clock)
        monkeypatch.setattr(speculator_module, "time", clock)
        place_drafts = loop_module._place_drafts
        commit = self.host.speculator.commit

        def count_pass(work):
            self.passes += 1
            place_drafts(work)

        def count_commit(verified):
            self.followed += 1
            commit(verified)

        monkeypatch.setattr(loop_module, "_place_drafts", count_pass)
        monkeypatch.setattr(self.host.speculator, "commit", count_commit)

    def answer(self, ids, new_tokens, sampling):
        pages = [range(drafting.PAGES_EACH)] * len(self.host.pool.groups)
        request = Request(ids, len(ids), len(ids) + new_tokens, pages, sampling=sampling)
        while request.length < request.max_length:
            self.loop.step([Work(request, request.length - request.num_computed)], may_burst=True)
        return request.token_ids[len(ids) : request.length].tolist()


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_a_head_that_is_never_right_rests(tmp_path, monkeypatch, name):
    host = HeadHost(heads.WithHead(name).save(tmp_path), monkeypatch)
    sampling = Sampling(temperature=100, seed=1)
    first = host.answer(prompt(5), 120, sampling)
    host.followed = 0
    assert host.answer(prompt(5), 120, sampling) == first
    assert host.followed <= 6


def test_a_head_drafts_again_after_a_rest(tmp_path, monkeypatch):
    folder = heads.WithHead("deepseek-v3").learn_to_count().save(tmp_path)
    host = HeadHost(folder, monkeypatch)
    steps = itertools.count()
    monkeypatch.setattr(Rests, "takes_step", lambda *_: next(steps) < 3)
    ids = heads.COUNTING[2]
    assert [host.answer(ids, 22, Sampling())] == reference.greedy(folder, [ids], 22)
    assert host.followed == host.passes - 3
    assert host.passes <= 17


def test_only_a_head_that_would_load_is_the_default(tiny, tmp_path, monkeypatch):
    def default(folder):
        config = Config.read(folder)
        return default_speculation(Source(str(folder)), Backbone(), lambda own: own.build(config, torch.float32))

    with_head = heads.WithHead("deepseek-v3").save(tmp_path)
    assert default(with_head) == DEFAULT_HEAD
    assert default(tiny("deepseek-v3")) is None
    assert default(tiny("llama")) is None
    monkeypatch.setenv("ATOM_DRAFTS", "0")
    assert default(with_head) is None


@given(allowed=st.sets(st.integers(0, 199), max_size=12), most=st.integers(0, 12))
def test_a_walk_lists_few_choices(allowed, most):
    mask = np.packbits(np.isin(np.arange(224), list(allowed)), bitorder="little").view(np.int32)
    walk = Walk(None, mask)
    assert walk.choices(most) == (sorted(allowed) if len(allowed) <= most else [])
    assert {token for token in range(300) if walk.allows(token)} == allowed


def test_the_table_of_choices_is_bounded(monkeypatch):
    monkeypatch.setattr(choices_module, "_GENERATION_ENTRIES", 30)
    choices = Choices()
    for token in range(1000):
        choices.add("scope", [token] * 3, Likeliest([token], [0]))
    known = [token for token in range(1000) if list(choices.shares("scope", [token] * 3))]
    assert known == list(range(known[0], 1000))
    assert 10 <= len(known) <= 22


def propose(drafts, text):
    request = Request(text, len(text), 100, (), scope="ours")
    return request, drafts.propose([request], [2], [None], [()], math.inf)[0]


def test_the_likeliest_tokens_are_learned_even_after_a_rejected_draft():
    drafts = DefaultDrafts(vocab_size=1000, most_tokens=64, is_fixed=True)
    request, proposed = propose(drafts, [1, 2, 3, 1])
    assert proposed == [2]
    request.put(request.length, [7])
    rows = [Likeliest([8, 7], [0, -2]), Likeliest([9, 5], [0, -2])]
    drafts.learn([Work(request, 2, proposed)], [[7, 5]], [1], rows.copy)
    assert propose(drafts, [1])[1] == [8]
    assert propose(drafts, [2])[1] == [9]


@pytest.mark.parametrize(
    ("written", "expected"),
    [([500], 21), ([500, 20], 21), ([23], 24), ([500, 21], 22)],
    ids=["a replaced token", "an inserted one", "some that are left out", "after a replaced one"],
)
def test_a_copy_goes_on_after_an_edit(written, expected):
    """The prompt's last part has the same tokens with others after them."""
    drafts = DefaultDrafts(vocab_size=1000, most_tokens=64, is_fixed=True)
    ids = [*range(10, 30), 20, 90, 21, 91, 23, 92]
    request = Request([*ids, 10], len(ids), 100, ())
    for token in [*range(11, 20), *written]:
        drafts.propose([request], [1], [None], [()], math.inf)
        request.put(request.length, [token])
        drafts.learn([Work(request, 1)], [[token]], [1], [Likeliest([token], [0])].copy)
    assert drafts.propose([request], [2], [None], [()], math.inf) == [[expected]]


def dense(tokens):
    """Bound by memory up to four tokens, and then by arithmetic."""
    return 0.02 * max(1 + tokens / 50, tokens / 4)


def moe(tokens):
    """Each token reads experts of its own."""
    return 0.02 * (0.15 + 0.85 * tokens)


def gain(step_seconds, num_requests, copying):
    """Tokens in a second over those without drafts, for text that repeats itself with the chance `copying`."""
    random = np.random.default_rng(0)
    drafts = DefaultDrafts(vocab_size=1000, most_tokens=512, is_fixed=False)
    texts = random.integers(1000, size=(num_requests, 9000))
    for place in range(100, texts.shape[1]):
        texts[:, place] = np.where(random.random(num_requests) < copying, texts[:, place - 50], texts[:, place])
    requests = [Request(text[:100], 100, len(text), ()) for text in texts]
    seconds = 0
    for _ in range(400):
        proposed = drafts.propose(requests, [100] * num_requests, [None] * num_requests, [()] * num_requests, 0.047)
        work = [Work(request, 1 + len(own), own) for request, own in zip(requests, proposed, strict=True)]
        pairs = zip(texts, work, strict=True)
        chosen = [text[one.request.length :][: one.num_tokens].tolist() for text, one in pairs]
        counts = list(map(loop_module._count_new, proposed, chosen))
        for request, tokens, count in zip(requests, chosen, counts, strict=True):
            request.put(request.length, tokens[:count])
        drafts.learn(work, chosen, counts, [Likeliest([token], [0]) for own in chosen for token in own].copy)
        size = sum(one.num_tokens for one in work)
        drafts.timed(size, counts, step_seconds(size))
        seconds += step_seconds(size)
    return sum(request.length - 100 for request in requests) / seconds / (num_requests / step_seconds(num_requests))


def test_good_drafts_are_verified():
    assert gain(dense, 1, copying=0.97) > 2.8


@pytest.mark.parametrize(
    ("step_seconds", "num_requests", "copying"),
    [(dense, 1, 0.0), (dense, 16, 0.7), (moe, 1, 0.6), (moe, 4, 0.6)],
    ids=["nothing to accept", "a large batch", "an MoE", "both"],
)
def test_drafts_that_do_not_pay_cost_little(step_seconds, num_requests, copying):
    assert gain(step_seconds, num_requests, copying) > 0.98
