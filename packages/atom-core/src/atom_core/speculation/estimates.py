"""What drafts cost and what they gain on this machine, for this model and these requests, learned while serving."""

import statistics
from collections import Counter, deque
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A small size runs slowly at first, until its step has been recorded. A large one seldom comes again.
_WARM_UP_RUNS = 2
_LARGEST_RECURRING = 64
_SAMPLES = 5
_MAX_AGE = 512
# Beyond what has been measured, reading the weights is taken to cost as much as computing this many tokens.
_FIXED_TOKENS = 8

_LEVELS = 8
_FIRST_GUESS = 0.6
_FIRST_GUESS_WEIGHT = 2.0
_MEMORY = 0.95
_LEVEL_MEMORY = 0.99


class Timings:
    """The seconds of a pass by its number of tokens: the median of the latest few, and straight lines in between."""

    def __init__(self) -> None:
        self._runs: Counter[int] = Counter()
        self._samples: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self._clock = 0
        self._sizes = self._seconds = np.zeros(0)

    def __bool__(self) -> bool:
        return bool(self._samples)

    def add(self, size: int, seconds: float) -> None:
        self._clock += 1
        if size > _LARGEST_RECURRING:
            dropped_bits = size.bit_length() - 3
            rounded = size >> dropped_bits << dropped_bits
            seconds *= rounded / size
            size = rounded
        else:
            self._runs[size] += 1
            if self._runs[size] <= _WARM_UP_RUNS:
                return
        self._samples.setdefault(size, deque(maxlen=_SAMPLES)).append(seconds)
        self._last_seen[size] = self._clock
        # Or a size that was once slow by chance would never be tried again.
        self._samples = {
            one: kept for one, kept in self._samples.items() if self._clock - self._last_seen[one] < _MAX_AGE
        }

        sizes = sorted(self._samples)
        medians = [statistics.median_low(self._samples[one]) for one in sizes]
        self._sizes = np.array(sizes)
        self._seconds = np.minimum.accumulate(medians[::-1])[::-1]  # fewer tokens never cost more

    def age(self) -> None:
        """After a pass that was not timed."""
        self._clock += 1

    def predict(self, sizes: ArrayLike) -> NDArray[Any]:
        nearest = np.clip(sizes, self._sizes[0], self._sizes[-1])
        beyond = np.add(sizes, _FIXED_TOKENS) / (nearest + _FIXED_TOKENS)
        seconds: NDArray[Any] = np.interp(nearest, self._sizes, self._seconds) * beyond
        return seconds


class Acceptance:
    """How often a draft is accepted if those before it are: of late, and for each level of the drafter's confidence."""

    def __init__(self) -> None:
        self._trials = _FIRST_GUESS_WEIGHT
        self._hits = _FIRST_GUESS * _FIRST_GUESS_WEIGHT
        self._trials_by_level = np.full(_LEVELS, _FIRST_GUESS_WEIGHT)
        self._hits_by_level = self._trials_by_level * (np.arange(_LEVELS) + 0.5) / _LEVELS

    @property
    def mean(self) -> float:
        return self._hits / self._trials

    def of(self, confidences: NDArray[Any]) -> NDArray[Any]:
        chances: NDArray[Any] = (self._hits_by_level / self._trials_by_level)[_level(confidences)]
        return chances

    def add(self, confidence: float, is_hit: bool) -> None:
        self._trials = self._trials * _MEMORY + 1
        self._hits = self._hits * _MEMORY + is_hit
        level = _level(confidence)
        self._trials_by_level[level] = self._trials_by_level[level] * _LEVEL_MEMORY + 1
        self._hits_by_level[level] = self._hits_by_level[level] * _LEVEL_MEMORY + is_hit

    def fade(self) -> None:
        """After a step without drafts. The mean stays, but the next verdict counts for more."""
        if self._trials > 1:
            self._trials *= _MEMORY
            self._hits *= _MEMORY


def _level(confidences: ArrayLike) -> NDArray[Any]:
    levels: NDArray[Any] = np.minimum(np.multiply(confidences, _LEVELS).astype(int), _LEVELS - 1)
    return levels
