"""How many drafts the loop makes, on a machine whose clock the test drives."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from atom_core.parallel.groups import Groups
from atom_core.runtime.step import PagedBatch
from atom_core.speculation import speculator
from atom_core.speculation.drafter import Draft, Drafter
from atom_core.speculation.records import NO_TOKEN, Options, Requests, Verified

RIGHT = 0
WRONG = 1


def dense(tokens):
    """Bound by memory up to four tokens, and then by arithmetic."""
    return max(1, tokens / 4)


def moe(tokens):
    """Each token reads experts of its own."""
    return 0.15 + 0.85 * tokens


class Machine(Drafter):
    """The model always chooses RIGHT. A draft is that with the chance `acceptance`."""

    caches = "some"

    def __init__(self, monkeypatch, step_seconds, num_requests):
        self.now = 0.0
        self.draft_seconds = 0.08
        self.step_seconds = step_seconds
        self.rows = torch.arange(num_requests)
        self.random = np.random.default_rng(0)
        monkeypatch.delenv("ATOM_FIXED_DRAFTS")
        monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: self.now))
        context = SimpleNamespace(groups=Groups(), device=torch.device("cpu"))
        model = SimpleNamespace(
            context=context, mtp={}, vocab_size=1000, length_rule=None, commit_accepted=lambda plans, num_rejected: None
        )
        self.loop = speculator.Speculator(model, self, Options("draft_model", 6))

    def start(self, requests):
        for _ in itertools.count():
            self.now += self.draft_seconds * dense(len(requests.rows))
            is_wrong = self.random.random(len(requests.rows)) >= self.acceptance
            yield Draft(torch.from_numpy(is_wrong.astype(int)), torch.full((len(is_wrong),), 0.6))

    def gain(self, acceptance, steps):
        """Tokens in a second, over those without drafts."""
        self.acceptance = acceptance
        start = self.now
        tokens = 0
        rows = self.rows
        for _ in range(steps):
            drafts = self.loop.propose(Requests(rows, rows, rows, rows, list))
            counts = 1 + (drafts != NO_TOKEN).sum(1)
            num_new = 1 + (drafts == RIGHT).cumprod(1).sum(1)
            self.loop.begin_step()
            self.now += self.step_seconds(int(counts.sum()))
            batch = PagedBatch(torch.cat([rows[:1], counts.cumsum(0)]), rows, rows, rows)
            token_ids = torch.column_stack([rows * RIGHT, drafts])
            step = SimpleNamespace(plans={}, token_ids=token_ids[token_ids != NO_TOKEN])
            self.loop.commit(
                Verified(step, batch, torch.empty(int(counts.sum())), rows, counts - num_new, rows * RIGHT)
            )
            tokens += int(num_new.sum())
        return tokens / (self.now - start) / (len(rows) / self.step_seconds(len(rows)))


def test_good_drafts_are_made_up_to_what_is_free_to_verify(monkeypatch):
    """Three drafts would give 2.38 times, and six 1.77."""
    assert Machine(monkeypatch, dense, 1).gain(0.8, steps=400) > 2.2


@pytest.mark.parametrize(
    ("step_seconds", "num_requests", "acceptance"),
    [(dense, 1, 0.0), (dense, 16, 0.7), (moe, 1, 0.6), (moe, 4, 0.6)],
    ids=["nothing to accept", "a large batch", "an MoE", "both"],
)
def test_drafts_that_do_not_pay_cost_little(monkeypatch, step_seconds, num_requests, acceptance):
    assert Machine(monkeypatch, step_seconds, num_requests).gain(acceptance, steps=200) > 0.97


def test_drafts_come_back_when_they_pay_again(monkeypatch):
    machine = Machine(monkeypatch, dense, 1)
    machine.gain(0.0, steps=300)
    machine.gain(0.8, steps=120)
    assert machine.gain(0.8, steps=200) > 2


def test_drafts_come_back_after_a_stall(monkeypatch):
    machine = Machine(monkeypatch, dense, 1)
    machine.gain(0.8, steps=50)
    machine.draft_seconds = 2
    machine.gain(0.8, steps=10)
    machine.draft_seconds = 0.08
    machine.gain(0.8, steps=300)
    assert machine.gain(0.8, steps=200) > 2


def test_a_drafter_that_stays_slow_costs_little(monkeypatch):
    machine = Machine(monkeypatch, dense, 1)
    machine.draft_seconds = 1
    assert machine.gain(0.8, steps=800) > 0.95
