"""Chooses how many drafts to make, and which of them to verify, for the most tokens in a second."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_core.speculation.estimates import Acceptance, Timings
from atom_core.speculation.records import NO_TOKEN

# A first draft may set off work that was put off, so it must promise this much.
_LEAST_GAIN = 1.05
# While drafts do not pay, this share of the time goes to finding out whether they would.
_PROBE_SHARE = 0.01
# Until it has been measured, as a share of the target's step.
_DRAFT_COST_GUESS = 0.1
# After this many steps without drafts their cost is measured anew, or one stall would end them for good.
_STEPS_UNTIL_STALE = 256
_SHORTEST_REST = 8
_LONGEST_REST = 256


class Proposal(NamedTuple):
    """One request's drafts, whether or not they are verified."""

    tokens: NDArray[Any]
    confidences: NDArray[Any]


class Rests:
    """When a head whose drafts do not pay stops following the model. Each rest is twice as long as the last."""

    def __init__(self) -> None:
        self.has_probed = False
        """Since it last rested or drafted."""
        self._length = _SHORTEST_REST
        self._steps_left = 0
        self._num_requests = 0

    def begin(self, num_requests: int) -> None:
        self.has_probed = False
        self._steps_left = self._length
        self._length = min(2 * self._length, _LONGEST_REST)
        self._num_requests = num_requests

    def drafted(self) -> None:
        self.has_probed = False
        self._length = max(self._length - 1, _SHORTEST_REST)

    def takes_step(self, num_requests: int) -> bool:
        """Whether a step is part of a rest. Drafts pay sooner in a small batch, so one of half the size ends it."""
        if not self._steps_left or 2 * num_requests <= self._num_requests:
            self._steps_left = 0
            return False
        self._steps_left -= 1
        return True


class Policy:
    """All that it knows is given to it, so ranks that give it the same numbers decide alike."""

    def __init__(self) -> None:
        self.steps = Timings()
        self.draft_passes = Timings()
        self.acceptance = Acceptance()
        self._proposals: dict[int, Proposal] = {}
        self._seconds_saved_up = 0.0
        self._probe_seconds = 0.0
        self._steps_without_drafts = 0

    def expect(self, rows: Sequence[int], tokens: NDArray[Any], confidences: NDArray[Any]) -> None:
        """Notes the drafts [requests, depth] of these rows."""
        self._proposals = dict(zip(rows, map(Proposal, tokens, confidences), strict=True))

    def judge(self, rows: Sequence[int], new_tokens: Sequence[Sequence[int]]) -> None:
        """Each new token of a request is a verdict on the draft in its place, even if that was not verified."""
        if not self._proposals:
            self.acceptance.fade()
        for row, chosen in zip(rows, new_tokens, strict=True):
            for draft, confidence, token in zip(*self._proposals.get(row, ((), ())), chosen, strict=False):
                if draft != NO_TOKEN:
                    self.acceptance.add(confidence, draft == token)
                if draft != token:
                    break
        self._proposals = {}

    def wants_another(self, survivals: NDArray[Any], num_tokens: int, seconds_spent: float) -> bool:
        """`survivals` [requests, depth] are the chances that the drafts so far are accepted. They join `num_tokens`."""
        num_requests, depth = survivals.shape
        last = survivals[:, -1:] if depth else np.ones((num_requests, 1))
        with_another = np.hstack([survivals, last * self.acceptance.mean])
        if self.draft_passes:
            pass_seconds = self.draft_passes.predict(num_requests)
        else:
            pass_seconds = _DRAFT_COST_GUESS * self.steps.predict(num_requests)
        now = self._rates(survivals, num_tokens, seconds_spent).max()
        then = self._rates(with_another, num_tokens, seconds_spent + float(pass_seconds)).max()
        return bool(then > now * (1 if depth else _LEAST_GAIN))

    def worth_verifying(self, survivals: NDArray[Any], num_tokens: int, seconds_spent: float) -> NDArray[Any]:
        """A mask like `survivals`. They fall along each row, so it keeps a start of each."""
        count = self._rates(survivals, num_tokens, seconds_spent).argmax()
        mask = np.zeros(survivals.size, bool)
        mask[np.argsort(-survivals, axis=None, kind="stable")[:count]] = True
        kept: NDArray[Any] = mask.reshape(survivals.shape) & (survivals > 0)
        return kept

    def went_without_drafts(self) -> None:
        self._steps_without_drafts += 1
        if self._steps_without_drafts % _STEPS_UNTIL_STALE == 0:
            self.draft_passes = Timings()

    def rested(self) -> None:
        """After a step that the drafter has not followed."""
        self.went_without_drafts()
        self.acceptance.fade()
        self.steps.age()

    def may_probe(self, num_tokens: int) -> bool:
        """Asked once for each step that goes without drafts."""
        step_seconds = float(self.steps.predict(num_tokens))
        self._seconds_saved_up += _PROBE_SHARE * step_seconds
        return self._seconds_saved_up > max(self._probe_seconds, step_seconds / 2)

    def probed(self, seconds: float) -> None:
        self._seconds_saved_up = 0.0
        self._probe_seconds = seconds

    def _rates(self, survivals: NDArray[Any], num_tokens: int, seconds_spent: float) -> NDArray[Any]:
        """The tokens to expect in a second, if none of the drafts is verified, or the likeliest, or two, and so on."""
        gains = np.concatenate([[0], np.sort(survivals, axis=None)[::-1]]).cumsum()
        rates: NDArray[Any] = (num_tokens + gains) / (
            self.steps.predict(num_tokens + np.arange(len(gains))) + seconds_spent
        )
        return rates
