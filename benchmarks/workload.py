"""What every program is asked to do, and its result."""

import math
from collections.abc import Sequence
from pydoc_data.topics import topics
from statistics import median
from typing import NamedTuple

TEXT = " ".join(" ".join(topics.values()).split())[:200_000]
"""Python's own manual: real text that every machine has."""
PREFILL_TOKENS = 512
CONTEXT_TOKENS = 64
DECODE_TOKENS = 32
BATCH = 16
COLUMNS = (f"Prefill {PREFILL_TOKENS}", "Single decode", f"Batch {BATCH}")


class Rates(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float
    batch: float


class Rounds:
    """One program's results."""

    def __init__(self, rounds: Sequence[Rates]) -> None:
        self._columns = list(zip(*rounds, strict=True))
        self.median = Rates(*map(median, self._columns))

    def cells(self) -> list[str]:
        return list(map(cell, self._columns))


def cell(rounds: Sequence[float]) -> str:
    """The median, and half the range of the rounds."""
    middle = median(rounds)
    return "" if math.isnan(middle) else f"{middle:.1f} ± {(max(rounds) - min(rounds)) / 2 / middle:.0%}"
