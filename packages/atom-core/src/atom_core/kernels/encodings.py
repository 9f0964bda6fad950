"""The weight encodings."""

from enum import IntEnum
from typing import Literal, NamedTuple

NumberFormat = Literal["plain", "signed", "unsigned", "e4m3", "e2m1", "nonlinear"]
"""How a code is read: as a float of the tensor's own dtype, an integer, a small float, or an index of levels."""
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""Those of GGUF's IQ4_NL."""


class EncodingSpec(NamedTuple):
    """What one stored code means. Four-bit codes come two to a byte, the low nibble first."""

    number_format: NumberFormat
    bits: int | None
    """Of one code. None if the tensor's dtype decides."""
    offset: int = 0
    """How far an unsigned code lies above its value."""
    mask: int = 0xFF
    """The bits of an unsigned code that count. A back end that repacks may leave out the others."""


class Encoding(IntEnum):
    """How a matrix stores its weights. ENCODINGS describes each, and the C++ kernels use the same numbers."""

    PLAIN = 0
    FP8 = 1
    INT8 = 2
    OFFSET_INT8 = 3
    OFFSET_INT4 = 4
    FP4 = 5
    UINT4 = 6
    UINT5 = 7
    OFFSET_INT5 = 8
    OFFSET_INT6 = 9
    NONLINEAR4 = 10

    @property
    def values_per_byte(self) -> int:
        """Or, if plain, per element of the tensor."""
        bits = encoding_spec(self).bits
        return 1 if bits is None else 8 // bits


ENCODINGS: dict[Encoding, EncodingSpec] = {
    Encoding.PLAIN: EncodingSpec("plain", bits=None),
    Encoding.FP8: EncodingSpec("e4m3", bits=8),  # with its NaN, and no infinity
    Encoding.INT8: EncodingSpec("signed", bits=8),
    Encoding.OFFSET_INT8: EncodingSpec("unsigned", bits=8, offset=128),
    Encoding.OFFSET_INT4: EncodingSpec("unsigned", bits=4, offset=8),
    Encoding.FP4: EncodingSpec("e2m1", bits=4),
    Encoding.UINT4: EncodingSpec("unsigned", bits=4),
    Encoding.UINT5: EncodingSpec("unsigned", bits=8, mask=0x1F),
    Encoding.OFFSET_INT5: EncodingSpec("unsigned", bits=8, offset=16, mask=0x1F),
    Encoding.OFFSET_INT6: EncodingSpec("unsigned", bits=8, offset=32, mask=0x3F),
    Encoding.NONLINEAR4: EncodingSpec("nonlinear", bits=4),
}
"""The one table of weight encodings. A back end decodes from it, and refuses an entry that it does not know."""


def encoding_spec(encoding: Encoding) -> EncodingSpec:
    """The encoding's entry in ENCODINGS."""
    if encoding not in ENCODINGS:
        raise ValueError(f"{encoding!r} is not a known weight encoding.")
    return ENCODINGS[encoding]
