"""Remembers the model's own likeliest next tokens, from positions that it has computed."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

CONTEXT_TOKENS = 3
"""How many of the tokens before a position the table looks at."""
NUM_LIKELIEST = 4
"""How many tokens it takes from each position."""
_KEPT_TOKENS = 4
# The likeliest token is chosen more often than its probability says, and by a greedy request always.
_FIRST_BONUS = 0.5
_GENERATION_ENTRIES = 1 << 15
# Votes are whole numbers, so that ranks whose CPUs round differently still agree.
_VOTES = 16
_MOST_VOTES = 32 * _VOTES


class Likeliest(NamedTuple):
    """The best of one row of scores, from the best down."""

    tokens: Sequence[int]
    scores: Sequence[float]


class _Entry(NamedTuple):
    total: int
    votes: dict[int, int]


class Choices:
    """What the model has favoured after each run of a few tokens. It keeps only the latest two generations."""

    def __init__(self) -> None:
        self._young: dict[Hashable, _Entry] = {}
        self._old: dict[Hashable, _Entry] = {}

    def add(self, scope: Hashable, before: Sequence[int], likeliest: Likeliest) -> None:
        """`before` are the last CONTEXT_TOKENS. Nothing that is learned leaves its `scope`."""
        best = likeliest.scores[0]
        weights = [math.exp(score - best) for score in likeliest.scores]
        weights[0] += _FIRST_BONUS * sum(weights)
        scale = _VOTES / sum(weights)
        pairs = zip(likeliest.tokens, weights, strict=True)
        new = {token: votes for token, weight in pairs if (votes := round(weight * scale))}
        for start in range(len(before)):
            key = (scope, *before[start:])
            entry = self._young.get(key) or self._old.get(key)
            self._young[key] = _merged(entry, new) if entry else _Entry(_VOTES, new)
        if len(self._young) > _GENERATION_ENTRIES:
            self._old = self._young
            self._young = {}

    def shares(self, scope: Hashable, before: Sequence[int]) -> Iterator[tuple[int, int, float]]:
        """Tokens that have followed an ending of `before`: its length, the token, and its share of the votes."""
        for length in range(1, len(before) + 1):
            key = (scope, *before[-length:])
            entry = self._young.get(key) or self._old.get(key)
            if not entry:
                return
            total = entry.total + _VOTES / 2  # one position is weak evidence
            for token, votes in entry.votes.items():
                yield length, token, votes / total


def _merged(entry: _Entry, new: dict[int, int]) -> _Entry:
    total, votes = entry
    if total >= _MOST_VOTES:  # so that it can still change its mind
        total //= 2
        votes = {token: count // 2 for token, count in votes.items()}
    votes = votes.copy()
    for token, count in new.items():
        votes[token] = votes.get(token, 0) + count
    if len(votes) > _KEPT_TOKENS:
        for token in sorted(votes, key=votes.__getitem__)[:-_KEPT_TOKENS]:
            del votes[token]
    return _Entry(total + _VOTES, votes)
