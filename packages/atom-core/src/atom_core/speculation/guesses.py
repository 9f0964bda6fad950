"""Guesses a request's next tokens: from its own text, the model's earlier choices, its grammar and any MTP head.

It runs in every step, so it is plain Python over a few tokens.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from atom_core.runtime.grammar import Walk
from atom_core.speculation.ngrams import find_match

CONTEXT_TOKENS = 3
"""How many of the tokens before a choice the table looks at."""
_LONGEST_MATCH = 6
_MATCH_CLASSES = 5
_MOST_VOTES = 3
_GENERATION_ENTRIES = 1 << 15
_FEW_CHOICES = 24
_PRIOR_TRIALS = 3
_MEMORY = 0.98
_HEAD_PRIOR = 0.7


class Guess(NamedTuple):
    """A candidate for one place."""

    token: int
    kind: Hashable
    """Guesses of one kind are taken to be right equally often."""
    prior: float
    """How often that is, until it has been counted."""


class Choices:
    """What the model has mostly chosen after each run of a few tokens. It keeps only the latest two generations."""

    def __init__(self) -> None:
        self._young: dict[Hashable, tuple[int, int]] = {}
        self._old: dict[Hashable, tuple[int, int]] = {}

    def add(self, scope: Hashable, before: Sequence[int], token: int, only_if_new: bool = False) -> None:
        """`before` are the last CONTEXT_TOKENS. Nothing that is learned leaves its `scope`."""
        for start in range(len(before)):
            key = (scope, *before[start:])
            leader, votes = self._young.get(key) or self._old.get(key) or (token, 0)
            if votes and only_if_new:
                continue
            if leader == token:
                self._young[key] = (token, min(votes + 1, _MOST_VOTES))
            else:
                self._young[key] = (leader, votes - 1) if votes > 1 else (token, 1)
        if len(self._young) > _GENERATION_ENTRIES:
            self._old = self._young
            self._young = {}

    def guess(self, scope: Hashable, before: Sequence[int]) -> Guess | None:
        """From the longest run that it knows."""
        for start in range(len(before)):
            key = (scope, *before[start:])
            if entry := self._young.get(key) or self._old.get(key):
                token, votes = entry
                length = len(before) - start
                return Guess(token, ("choice", length, votes), 0.1 * length + 0.1 * votes)
        return None


class Odds:
    """How often each kind of guess has lately been right."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, guess: Guess) -> float:
        hits, trials = self._counts.get(guess.kind, (0, 0))
        return (hits + _PRIOR_TRIALS * guess.prior) / (trials + _PRIOR_TRIALS)

    def judge(self, guesses: Sequence[Guess], token: int) -> None:
        for guess in guesses:
            hits, trials = self._counts.get(guess.kind, (0, 0))
            self._counts[guess.kind] = (hits * _MEMORY + (guess.token == token), trials * _MEMORY + 1)


def guess_places(
    history: NDArray[Any],
    choices: Choices,
    scope: Hashable,
    odds: Odds,
    walk: Walk | None,
    vocab_size: int,
    from_head: Sequence[int],
) -> Iterator[list[Guess]]:
    """The guesses for each next place, likeliest first. The next place follows that one, which `walk` must take."""
    before: list[int] = history[-CONTEXT_TOKENS:].tolist()
    match = find_match(history, 1, _LONGEST_MATCH)
    depth = 0
    while True:
        copied = None
        if match:
            token = int(match.continuation[depth % len(match.continuation)])  # a short one repeats itself
            strength = min((match.length + depth).bit_length(), _MATCH_CLASSES)
            copied = Guess(token, ("match", strength, depth > 0), 1 - 1 / (1 + strength**2 / 4))
        guesses = _combined(copied, choices.guess(scope, before))
        if depth < len(from_head):
            guesses.append(Guess(from_head[depth], ("head", depth), _HEAD_PRIOR))
        guesses = [guess for guess in guesses if 0 <= guess.token < vocab_size]  # a host may mark images otherwise
        if walk:
            guesses = _constrained(guesses, walk, vocab_size)
        if not guesses:
            return
        guesses.sort(key=odds.of, reverse=True)
        yield guesses
        before = [*before, guesses[0].token][-CONTEXT_TOKENS:]
        if depth < len(from_head) and from_head[depth] != guesses[0].token:
            from_head = ()
        depth += 1
        if copied and copied.token != guesses[0].token:
            match = None


def _combined(copied: Guess | None, chosen: Guess | None) -> list[Guess]:
    if copied and chosen and copied.token == chosen.token:
        return [Guess(copied.token, (copied.kind, chosen.kind), max(copied.prior, chosen.prior))]
    return [guess for guess in (copied, chosen) if guess]


def _constrained(guesses: list[Guess], walk: Walk, vocab_size: int) -> list[Guess]:
    """Text that a grammar forces allows each of its prefixes. The longest is the usual one, and was merged last."""
    few = [token for token in walk.choices(_FEW_CHOICES) if token < vocab_size]
    if len(few) == 1:
        return [Guess(few[0], "forced", 1.0)]
    allowed = [guess._replace(kind=(guess.kind, bool(few))) for guess in guesses if walk.allows(guess.token)]
    return [*allowed, Guess(few[-1], ("longest", len(few).bit_length()), 0.5)] if few else allowed
