"""Truncation and the draw, for one row of scores in NumPy. Hosts' own samplers sort the vocabulary or need a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[Any]

ALL_BANNED = (
    "ATOM has no token to choose, because this request bans every one. Loosen its logit bias, allowed tokens, "
    "bad words, min_tokens or grammar."
)

_BUCKET = 256


def keep_min_p(scores: Scores, min_p: float) -> None:
    """Bans, in place, the tokens less likely than `min_p` of the likeliest."""
    if min_p:
        _drop_below(scores, scores.max() + np.log(min_p))


def keep_top_k(scores: Scores, top_k: int) -> None:
    """Here and in `keep_top_p`, tokens that tie with the last one kept are kept too."""
    if top_k < len(scores):
        _drop_below(scores, np.partition(scores, -top_k)[-top_k])


def keep_top_p(scores: Scores, top_p: float) -> None:
    """Bans, in place, all but the likeliest tokens whose probabilities add up to `top_p`."""
    if top_p >= 1 or not np.isfinite(row_max := scores.max()):
        return
    total = float(np.exp(scores - row_max).sum())
    # Tokens under this bound weigh less than 1 - top_p all together, so only the others need sorting.
    bound = min(row_max, row_max + np.log((1 - top_p) * total / len(scores)))
    candidates = np.sort(scores[scores >= bound])[::-1]
    needed = np.searchsorted(np.exp(candidates - row_max).cumsum(dtype=np.float64), top_p * total)
    _drop_below(scores, candidates[min(int(needed), len(candidates) - 1)])


def _drop_below(scores: Scores, floor: float) -> None:
    np.putmask(scores, scores < floor, -np.inf)


def draw(scores: Scores, seed: int, position: int) -> int:
    """A token, by the softmax of `scores`. It depends on these arguments alone, never on the rest of a batch.

    This is an exponential race among buckets, then within the winner. That is exact, and needs few random numbers.
    Unlike a search of the cumulative sum, it seldom changes its outcome when rounding nudges the scores.
    """
    if not np.isfinite(row_max := scores.max()):
        return int(scores.argmax())
    weights = np.exp(scores - row_max)
    random = np.random.default_rng([seed % 2**64, position])

    def race(entrants: Scores) -> int:
        return int((entrants / np.maximum(random.standard_exponential(len(entrants)), 1e-300)).argmax())

    first = race(np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET))) * _BUCKET
    return first + race(weights[first : first + _BUCKET])
