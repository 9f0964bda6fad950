"""What the ranks of one machine talk through, in place of their host's collectives."""

from array import array
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Channel:
    """One rank's end of memory that all ranks of a group have mapped."""

    memory: Tensor
    descriptor: int
    """Of the file behind it. A rank that is alive holds a lock on the byte of its own number."""
    rank: int
    num_ranks: int
    traffic: "array[float]"
    """Bytes and seconds, to which each collective adds."""
