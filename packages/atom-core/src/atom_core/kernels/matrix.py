"""A linear map, in the bytes that its checkpoint stores."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Encoding(IntEnum):
    """Four-bit values come two to a byte, the low nibble first."""

    PLAIN = 0
    FP8 = 1  # E4M3. No quantizer writes its NaN, so a back end may read that code as 480.
    INT8 = 2
    OFFSET_INT8 = 3  # unsigned, 128 above the value
    OFFSET_INT4 = 4  # unsigned, 8 above the value
    FP4 = 5  # E2M1


BLOCK_UNIT = 16
"""A block of scales is a multiple of this many columns wide, unless it spans the row."""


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

    def _with_scales_per_row(self) -> "Matrix":
        def spread(blocks: Tensor | None) -> Tensor | None:
            if blocks is None:
                return None
            return blocks.repeat_interleave(self.block_rows, dim=0)[self.first_row :][: len(self.weight)]

        return self._replace(scales=spread(self.scales), zeros=spread(self.zeros), block_rows=1, first_row=0)
