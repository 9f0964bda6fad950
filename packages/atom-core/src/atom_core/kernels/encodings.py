"""The table of weight encodings. Each back end decodes from a row's fields, and refuses a row that it cannot read."""

import math
from dataclasses import dataclass
from enum import Enum, unique
from typing import Literal

NumberFormat = Literal["plain", "signed", "unsigned", "e4m3", "e2m1", "nonlinear"]
"""How a code is read: as a float of the tensor's own dtype, an integer, a small float, or an index of levels."""


@dataclass(frozen=True)
class EncodingSpec:
    """What one stored code means, before any zero point or scale."""

    number_format: NumberFormat
    bits: int = 0
    """Of one code. 0 if the tensor's dtype decides."""
    offset: int = 0
    """How far an unsigned code lies above its value."""
    levels: tuple[int, ...] = ()
    """The value of each nonlinear code: 16 integers that fit int8."""
    run: int = 0
    """If the codes come from a matrix's codebook, how many consecutive ones an entry holds."""
    has_signs: bool = False
    """Whether the top bit of a nonlinear code is its sign, which a codebook leaves clear."""
    on_gpus: bool = False
    """Whether the GPU kernels take it. Set it once their tests have passed with it on a GPU."""

    @property
    def stored_bits(self) -> int:
        """A code lies in the bottom of a nibble if it fits one, low nibble first, and otherwise of a byte.

        The bits above it are ignored.
        """
        return 4 if 0 < self.bits <= 4 else 8 * math.ceil(self.bits / 8)


def _eight(*levels: int) -> tuple[int, ...]:
    return (*levels, *[0] * (8 - len(levels)))


def _with_signs(*magnitudes: int, run: int = 0) -> EncodingSpec:
    positive = _eight(*magnitudes)
    levels = (*positive, *(-level for level in positive))
    return EncodingSpec("nonlinear", bits=4, levels=levels, run=run, has_signs=True)


@unique
class Encoding(Enum):
    """How a matrix stores its weights. The CPU kernels take those that fit a row of csrc/matmul/encodings.h."""

    PLAIN = EncodingSpec("plain", on_gpus=True)
    FP8 = EncodingSpec("e4m3", bits=8, on_gpus=True)  # with its NaN, and no infinity
    INT8 = EncodingSpec("signed", bits=8, on_gpus=True)
    OFFSET_INT8 = EncodingSpec("unsigned", bits=8, offset=128, on_gpus=True)
    OFFSET_INT4 = EncodingSpec("unsigned", bits=4, offset=8, on_gpus=True)
    FP4 = EncodingSpec("e2m1", bits=4, on_gpus=True)
    UINT4 = EncodingSpec("unsigned", bits=4, on_gpus=True)
    UINT5 = EncodingSpec("unsigned", bits=5, on_gpus=True)
    OFFSET_INT5 = EncodingSpec("unsigned", bits=5, offset=16, on_gpus=True)
    OFFSET_INT6 = EncodingSpec("unsigned", bits=6, offset=32, on_gpus=True)
    OFFSET_INT3 = EncodingSpec("unsigned", bits=3, offset=4)
    UINT2 = EncodingSpec("unsigned", bits=2)
    TERNARY = EncodingSpec("unsigned", bits=2, offset=1)
    NONLINEAR4 = EncodingSpec(  # GGUF's IQ4_NL
        "nonlinear",
        bits=4,
        levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
        on_gpus=True,
    )
    # GGUF's IQ3_S. Its codebook would save a fifth of the memory, and decode four times as slowly.
    ODD4 = _with_signs(1, 3, 5, 7, 9, 11, 13, 15)
    # GGUF's IQ3_XXS, and its IQ2 and IQ1 types. The levels of the last are -8, 0 and 8, each plus or minus 1.
    QUADS = _with_signs(4, 12, 20, 28, 36, 44, 52, 62, run=4)
    OCTETS = _with_signs(8, 25, 43, run=8)
    TERNARY_OCTETS = EncodingSpec("nonlinear", bits=4, levels=(*_eight(-7, 1, 9), *_eight(-9, -1, 7)), run=8)

    def __repr__(self) -> str:
        return str(self)

    @property
    def values_per_byte(self) -> int:
        """Or, if plain, per element of the tensor."""
        return 2 if encoding_spec(self).stored_bits == 4 else 1


def encoding_spec(encoding: Encoding) -> EncodingSpec:
    """The encoding's row."""
    if not isinstance(encoding, Encoding):
        raise ValueError(f"{encoding!r} is not a known weight encoding.")
    return encoding.value
