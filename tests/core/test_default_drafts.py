"""The drafts that bursts make of their own accord."""

import math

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
from atom_core.speculation.choices import Choices, Likeliest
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
