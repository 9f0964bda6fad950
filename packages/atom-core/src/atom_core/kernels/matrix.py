"""A linear map, in the bytes that its checkpoint stores."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor


class Encoding(IntEnum):
    """Four-bit values come two to a byte, the low nibble first."""

    PLAIN = 0
    FP8 = 1  # E4M3, with its NaN and no infinity
    INT8 = 2
    OFFSET_INT8 = 3  # unsigned, 128 above the value
    OFFSET_INT4 = 4  # unsigned, 8 above the value
    FP4 = 5  # E2M1

    @property
    def values_per_byte(self) -> int:
        return 2 if self in (Encoding.OFFSET_INT4, Encoding.FP4) else 1


BLOCK_UNIT = 16
"""A block of scales is a multiple of this many columns wide, unless it spans the row."""
GROUP = 32
"""How many weights share a scale when ATOM itself quantizes them."""


class Matrix(NamedTuple):
    """Unless it is plain, a weight is `(value - zero) * scale`, with one zero and one scale for each block."""

    weight: Tensor
    """[outputs, inputs] floats if plain, and otherwise [outputs, bytes]."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """[row blocks, column blocks], counts rounded up: floats, or bytes that stand for 2 ** (byte - 127)."""
    zeros: Tensor | None = None
    """int8, in the shape of the scales."""
    encoding: Encoding = Encoding.PLAIN
    columns: int = 0
    block_rows: int = 1
    block_columns: int = 0
    first_row: int = 0
    """How far into its block the first row lies."""

    def rows(self, start: int, stop: int, step: int = 1) -> "Matrix":
        """A view of some outputs."""
        if step != 1 and self.block_rows != 1:
            return self._with_scales_per_row().rows(start, stop, step)
        first_block, first_row = divmod(start + self.first_row, self.block_rows)
        blocks = slice(first_block, -(-(stop + self.first_row) // self.block_rows), step)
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
        bias = None if start else self.bias
        if self.encoding is Encoding.PLAIN:
            return Matrix(self.weight[:, start:stop], bias)
        width = self.block_columns
        per_byte = self.encoding.values_per_byte
        within_one = start // width == (stop - 1) // width
        # A cut inside a block leaves narrower blocks, several to one stored scale.
        narrower = width if within_one else math.gcd(width, start)

        def cut(blocks: Tensor | None) -> Tensor | None:
            if blocks is None:
                return None
            spread = blocks if narrower == width else blocks.repeat_interleave(width // narrower, dim=1)
            return spread[:, start // narrower : -(-stop // narrower)]

        return self._replace(
            weight=self.weight[:, start // per_byte : -(-stop // per_byte)],
            bias=bias,
            scales=cut(self.scales),
            zeros=cut(self.zeros),
            columns=stop - start,
            block_columns=narrower,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        fields: list[Any] = [change(field) if isinstance(field, Tensor) else field for field in self]
        return Matrix(*fields)

    def _with_scales_per_row(self) -> "Matrix":
        def spread(blocks: Tensor | None) -> Tensor | None:
            if blocks is None:
                return None
            return blocks.repeat_interleave(self.block_rows, dim=0)[self.first_row :][: len(self.weight)]

        return self._replace(scales=spread(self.scales), zeros=spread(self.zeros), block_rows=1, first_row=0)
