"""However many rows need logits, only a bounded number are computed at once."""

import pytest
import torch

from atom_core import Runner
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime import budget
from atom_core.speculation.drafter import Draft
from atom_core.speculation.records import NO_TOKEN, Options
from tests.support.core.drafting import Host
from tests.support.models import reference
from tests.support.models.checkpoints import VOCABULARY, prompt

PROMPTS = [prompt(19, seed=1), prompt(1, seed=2), prompt(30, seed=3)]


@pytest.fixture
def rows_at_once(monkeypatch):
    """Makes the bound two rows, and lists the rows of each call for logits."""
    monkeypatch.setattr(budget, "_LOGIT_BYTES", 2 * 4 * VOCABULARY)
    counts = []
    logits = LanguageModel.logits

    def counted(model, hidden):
        counts.append(len(hidden))
        return logits(model, hidden)

    monkeypatch.setattr(LanguageModel, "logits", counted)
    return counts


def test_a_runner(tiny, rows_at_once, monkeypatch):
    folder = tiny("llama")
    runner = Runner(folder)
    monkeypatch.setattr(runner.model.context, "max_tokens", 7)
    torch.testing.assert_close(runner.logits(PROMPTS[0]), reference.logits(folder, PROMPTS[0]), atol=1e-4, rtol=0)
    assert runner.generate(PROMPTS, 4) == reference.greedy(folder, PROMPTS, 4)
    assert max(rows_at_once) == 2


def test_a_draft_for_each_of_many_requests(tiny, rows_at_once):
    model = Runner(tiny("llama")).model
    hidden = torch.randn(5, model.hidden_size, generator=torch.Generator().manual_seed(0))
    draft = Draft.likeliest(model, hidden)
    assert rows_at_once == [2, 2, 1]
    expected = reference.load(tiny("llama")).lm_head(hidden).softmax(1).max(1)
    assert torch.equal(draft.tokens, expected.indices)
    torch.testing.assert_close(draft.confidences, expected.values)


@pytest.mark.parametrize("fixed", ["0", "1"])
@pytest.mark.parametrize(("bound", "depth"), [(2, 0), (5, 0), (11, 2), (100, 5)])
def test_the_step_that_verifies_stays_within_the_bound(tiny, monkeypatch, fixed, bound, depth):
    monkeypatch.setenv("ATOM_FIXED_DRAFTS", fixed)
    monkeypatch.setattr(budget, "_LOGIT_BYTES", bound * 4 * VOCABULARY)
    folder = tiny("llama")
    host = Host(folder, Options("draft_model", 5, str(folder)))
    host.start(PROMPTS)
    depths = set()
    for _ in range(6):
        host.step()
        depths.update((host.drafts != NO_TOKEN).sum(1).tolist())
    assert depths == {depth} if fixed == "1" else max(depths) <= depth
    new_tokens = [text[len(ids) :][:6] for text, ids in zip(host.texts, PROMPTS, strict=True)]
    assert new_tokens == reference.greedy(folder, PROMPTS, 6)
