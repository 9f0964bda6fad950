"""What every program is asked to do, and its result."""

from typing import NamedTuple

PREFILL_TOKENS = 512
CONTEXT_TOKENS = 128
DECODE_TOKENS = 48
BATCH = 16


class Rates(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float
    batch: float
