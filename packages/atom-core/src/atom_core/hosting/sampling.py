"""Truncation and the draw, for one row of scores in NumPy. Hosts' own samplers sort the vocabulary or need a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[Any]

ALL_BANNED = (
    "ATOM has no token to choose, because this request bans every one. Loosen its logit bias, allowed tokens, "
    "bad words, least length or grammar."
)

_BUCKET = 256


def keep_min_p(scores: Scores, share: float) -> None:
    if share:
        _drop_below(scores, scores.max() + np.log(share))


def keep_top_k(scores: Scores, count: int) -> None:
    """Here and in `keep_top_p`, tokens that tie with the last one kept are kept too."""
    if count < len(scores):
        _drop_below(scores, np.partition(scores, -count)[-count])


def keep_top_p(scores: Scores, mass: float) -> None:
    if mass >= 1 or not np.isfinite(peak := scores.max()):
        return
    total = float(np.exp(scores - peak).sum())
    # Tokens under this bound weigh less than 1 - mass all together, so only the others need sorting.
    bound = min(peak, peak + np.log((1 - mass) * total / len(scores)))
    candidates = np.sort(scores[scores >= bound])[::-1]
    needed = np.searchsorted(np.exp(candidates - peak).cumsum(dtype=np.float64), mass * total)
    _drop_below(scores, candidates[min(int(needed), len(candidates) - 1)])


def _drop_below(scores: Scores, floor: float) -> None:
    np.putmask(scores, scores < floor, -np.inf)


def draw(scores: Scores, seed: int, position: int) -> int:
    """A token, by the softmax of `scores`. It depends on these arguments alone, never on the rest of a batch.

    This is an exponential race among buckets, then within the winner. That is exact, and needs few random numbers.
    Unlike a search of the cumulative sum, it seldom changes its outcome when rounding nudges the scores.
    """
    if not np.isfinite(peak := scores.max()):
        return int(scores.argmax())
    weights = np.exp(scores - peak)
    random = np.random.default_rng([seed % 2**64, position])

    def race(entrants: Scores) -> int:
        return int((entrants / np.maximum(random.standard_exponential(len(entrants)), 1e-300)).argmax())

    first = race(np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET))) * _BUCKET
    return first + race(weights[first : first + _BUCKET])
