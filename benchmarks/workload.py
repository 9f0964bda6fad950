"""What every program is asked to do, and its result."""

from pydoc_data.topics import topics
from typing import NamedTuple

TEXT = " ".join(" ".join(topics.values()).split())[:200_000]
"""Python's own manual: real text that every machine has."""
PREFILL_TOKENS = 512
CONTEXT_TOKENS = 128
DECODE_TOKENS = 48
BATCH = 16
COLUMNS = (f"Prefill {PREFILL_TOKENS}", "Single decode", f"Batch {BATCH}")


class Rates(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float
    batch: float
