"""A linear map, in the bytes that its checkpoint stores."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from torch import Tensor

NumberFormat = Literal["plain", "signed", "unsigned", "e4m3", "e2m1"]
"""How a code is read: as a float of the tensor's own dtype, as an integer, or as a small float."""


class EncodingSpec(NamedTuple):
    """What one stored code means. Four-bit codes come two to a byte, the low nibble first."""

    number_format: NumberFormat
    bits: int | None
    """Of one code. None if the tensor's dtype decides."""
    offset: int = 0
    """How far an unsigned code lies above its value."""


class Encoding(IntEnum):
    """How a matrix stores its weights. ENCODINGS describes each, and the C++ kernels use the same numbers."""

    PLAIN = 0
    FP8 = 1
    INT8 = 2
    OFFSET_INT8 = 3
    OFFSET_INT4 = 4
    FP4 = 5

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
}
"""The one table of weight encodings. A back end decodes from it, and refuses an entry that it does not know."""


def encoding_spec(encoding: Encoding) -> EncodingSpec:
    """The encoding's entry in ENCODINGS."""
    if encoding not in ENCODINGS:
        raise ValueError(f"{encoding!r} is not a known weight encoding.")
    return ENCODINGS[encoding]


E8M0_BIAS = 127
"""A scale that is stored as a byte stands for 2 ** (byte - E8M0_BIAS)."""
BLOCK_UNIT = 16
"""A block of scales is a multiple of this many columns wide, unless it spans the row."""
GROUP = 32
"""How many weights share a scale when ATOM itself quantizes them."""


class Matrix(NamedTuple):
    """The weights and bias of a linear map, as views of what was loaded.

    Unless it is plain, a weight is `(value - zero) * scale`, with one zero and one scale for each block.
    """

    weight: Tensor
    """[out_features, in_features] floats if plain, and otherwise [out_features, bytes]."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """[row blocks, column blocks], counts rounded up: floats, or E8M0 bytes."""
    zeros: Tensor | None = None
    """int8, in the shape of the scales."""
    encoding: Encoding = Encoding.PLAIN
    columns: int = 0
    """in_features, unless it is plain."""
    block_rows: int = 1
    block_columns: int = 0
    first_row: int = 0
    """How far into its block the first row lies."""
    packed: Tensor | None = None
    """Bytes that only the back end which wrote them can read: the weights, scales and zeros in its own layout."""

    def rows(self, start: int, stop: int, step: int = 1) -> "Matrix":
        """A view of some outputs."""
        self._require_unpacked()
        if step != 1 and self.block_rows != 1:
            return self._with_scales_per_row().rows(start, stop, step)
        first_block, first_row = divmod(start + self.first_row, self.block_rows)
        end_block = math.ceil((stop + self.first_row) / self.block_rows)
        blocks = slice(first_block, end_block, step)
        return self._replace(
            weight=self.weight[start:stop:step],
            bias=None if self.bias is None else self.bias[start:stop:step].contiguous(),
            scales=None if self.scales is None else self.scales[blocks],
            zeros=None if self.zeros is None else self.zeros[blocks],
            first_row=first_row,
        )

    def inputs(self, start: int, stop: int) -> "Matrix":
        """A view of some inputs. The bias goes with the first ones, so that a sum over the parts has it once.

        If quantized, `start` is even, and a multiple of BLOCK_UNIT unless one scale spans the row.
        """
        self._require_unpacked()
        bias = None if start else self.bias
        if self.encoding is Encoding.PLAIN:
            return Matrix(self.weight[:, start:stop], bias)
        width = self.block_columns
        per_byte = self.encoding.values_per_byte
        within_one_block = start // width == (stop - 1) // width
        # A cut inside a block leaves narrower blocks, several to one stored scale.
        narrower = width if within_one_block else math.gcd(width, start)

        def cut(blocks: Tensor | None) -> Tensor | None:
            if blocks is None:
                return None
            if narrower == width:
                return blocks[:, start // width : math.ceil(stop / width)]
            return blocks[:, [column // width for column in range(start, stop, narrower)]]

        return self._replace(
            weight=self.weight[:, start // per_byte : math.ceil(stop / per_byte)],
            bias=bias,
            scales=cut(self.scales),
            zeros=cut(self.zeros),
            columns=stop - start,
            block_columns=narrower,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """The same matrix, with `change` applied to each of its tensors."""
        fields: list[Any] = [change(field) if isinstance(field, Tensor) else field for field in self]
        return Matrix(*fields)

    def without_rows(self) -> "Matrix":
        """A repacked matrix that holds nothing twice. What it gives up keeps its dtype and its number of rows."""

        def emptied(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.new_empty(len(tensor), 0)

        weight = self.weight.new_empty(len(self.weight), 0)
        return self._replace(weight=weight, scales=emptied(self.scales), zeros=emptied(self.zeros))

    def _require_unpacked(self) -> None:
        if self.packed is not None:
            raise ValueError("A repacked matrix cannot be cut. Cut it first.")

    def _with_scales_per_row(self) -> "Matrix":
        def spread(blocks: Tensor | None) -> Tensor | None:
            if blocks is None:
                return None
            return blocks.repeat_interleave(self.block_rows, dim=0)[self.first_row :][: len(self.weight)]

        return self._replace(scales=spread(self.scales), zeros=spread(self.zeros), block_rows=1, first_row=0)
