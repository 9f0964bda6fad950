"""Guesses a request's next token: from its own text, the model's earlier choices, its grammar and any MTP head.

It runs in every step, so it is plain Python over a few tokens.
"""

import math
from collections.abc import Iterable, Sequence

from atom_core.runtime.grammar import Walk
from atom_core.speculation.choices import CONTEXT_TOKENS
from atom_core.speculation.copies import Copy

Evidence = dict[int, dict[str, float]]
"""For each candidate token, the features that speak for it."""

_FEW_CHOICES = 24
_LONGEST_COUNTED = 32
_LEAST_SHARE = 0.04
_SHARE_FEATURES = {length: f"share after {length}" for length in range(1, CONTEXT_TOKENS + 1)}
_LOOP_TOKENS = 24
_LEARNING_RATE = 0.04

_FIRST_WEIGHTS = {
    "bias": -2.3,
    "copy": 0.8,
    "copy length": 0.8,
    "copy rate": 1.6,
    "near copy rate": 2.4,
    "output": -0.5,
    "output length": -1.3,
    "loop": -0.7,
    "resumed copy": -0.3,
    "resumed copy rate": 1.4,
    "choice": -0.2,
    "share after 1": 2.3,
    "share after 2": 2.3,
    "share after 3": 1.8,
    "one of few": 2.8,
    "longest of few": -1.2,
    "forced": 9.0,
    "head": 4.0,
    "head depth": -0.3,
}
"""Fitted to chat, rewriting and JSON from two small models, apart from the last three."""


class Odds:
    """The chance that each candidate is right: a softmax regression, which goes on learning from every verdict."""

    def __init__(self) -> None:
        self._weights = dict(_FIRST_WEIGHTS)

    def chances(self, evidence: Evidence) -> dict[int, float]:
        """They leave some for a token that is no candidate."""
        weights = self._weights
        odds = {}
        for token, features in evidence.items():
            logit = weights["bias"]
            for name, value in features.items():
                logit += weights[name] * value
            odds[token] = math.exp(logit)
        total = 1 + sum(odds.values())
        return {token: own / total for token, own in odds.items()}

    def judge(self, evidence: Evidence, chances: dict[int, float], chosen: int) -> None:
        """One step of gradient descent."""
        weights = self._weights
        for token, features in evidence.items():
            change = _LEARNING_RATE * ((token == chosen) - chances[token])
            weights["bias"] += change
            for name, value in features.items():
                weights[name] += change * value


def from_choices(shares: Iterable[tuple[int, int, float]]) -> Evidence:
    """Given those of `Choices.shares`."""
    evidence: Evidence = {}
    for length, token, share in shares:
        if share >= _LEAST_SHARE:
            evidence.setdefault(token, {"choice": 1})[_SHARE_FEATURES[length]] = share
    return evidence


def add_copies(evidence: Evidence, copies: Sequence[Copy], rate: float, output: range) -> None:
    """`rate` is the cursor's, and `output` has the indices of the text after its prompt."""
    for copy in reversed(copies):
        features = evidence.setdefault(copy.token, {})
        if not copy.length:
            features["resumed copy"] = 1
            features["resumed copy rate"] = rate
            continue
        strength = math.log(min(copy.length, _LONGEST_COUNTED))
        features["copy"] = 1
        features["copy length"] = strength
        features["copy rate"] = rate
        if copy.is_near:
            features["near copy rate"] = rate
        # The table has seen the output too. And a model seldom repeats what it has only just written.
        if copy.source in output:
            features["output"] = 1
            features["output length"] = strength
            features["loop"] = max(0, 1 - (output.stop - copy.source) / _LOOP_TOKENS)


def add_head(evidence: Evidence, token: int, depth: int) -> None:
    """An MTP head has drafted the token, after `depth` others."""
    evidence.setdefault(token, {}).update({"head": 1, "head depth": depth})


def constrain(evidence: Evidence, walk: Walk) -> Evidence:
    """Text that a grammar forces allows each of its prefixes. The longest is the usual one, and was merged last."""
    few = walk.choices(_FEW_CHOICES)
    if len(few) == 1:
        return {few[0]: {"forced": 1}}
    allowed = {token: features for token, features in evidence.items() if token >= 0 and walk.allows(token)}
    if few:
        allowed.setdefault(few[-1], {})["longest of few"] = 1
        for features in allowed.values():
            features["one of few"] = 1
    return allowed
