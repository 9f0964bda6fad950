"""A linear map, in the bytes that its checkpoint stores."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.encodings import Encoding

E8M0_BIAS = 127
"""A scale that is stored as a byte stands for 2 ** (byte - E8M0_BIAS)."""
BLOCK_UNIT = 16
"""A block of scales is a multiple of this many columns wide, unless it spans the row."""
GROUP = 32
"""How many weights share a scale when ATOM itself quantizes them."""
FP8_BLOCK = 128
"""Both sides of a block of scales in DeepSeek-V3."""

_PER_BLOCK = ("scales", "zeros", "mins")
_PER_SUPER = ("super_scales", "super_mins")


class Matrix(NamedTuple):
    """The weights and bias of a linear map, as views of what was loaded.

    Unless it is plain, a weight is `(value - zero) * scale - min`, with one of each for every block.
    """

    weight: Tensor
    """[out_features, in_features] floats if plain, and otherwise [out_features, bytes]."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """[row blocks, column blocks], counts rounded up: floats, E8M0 bytes, or int8."""
    zeros: Tensor | None = None
    """int8, in the shape of the scales."""
    encoding: Encoding = Encoding.PLAIN
    columns: int = 0
    """in_features. A plain matrix has it only if it is to be repacked."""
    block_rows: int = 1
    block_columns: int = 0
    first_row: int = 0
    """How far into its block the first row lies."""
    packed: Tensor | None = None
    """Bytes that only the back end which wrote them can read: the weights, scales and zeros in its own layout."""
    mins: Tensor | None = None
    """In the shape and the dtype of the scales."""
    super_scales: Tensor | None = None
    """Floats that multiply the scales, one for each `super_columns` of a row of them."""
    super_mins: Tensor | None = None
    """The same for the mins."""
    super_columns: int = 0
    order: Tensor | None = None
    """int32: the input that each stored column meets, or -1 for padding. Blocks then count stored columns."""
    codebook: Tensor | None = None
    """int32 [entries]: each run of codes that may occur, for a back end that would keep only their indices.

    An entry's byte `i` has the run's code `i` in its low nibble, and any code `i + 4` in its high one.
    """

    @property
    def has_only_scales_and_zeros(self) -> bool:
        """Only the CPU kernels and the reference take any other."""
        return self.mins is None and self.super_scales is None and self.order is None

    @property
    def is_block_fp8(self) -> bool:
        """Whether it is as DeepSeek-V3 stores weights, which is what libraries take: whole blocks, and no bias."""
        has_squares = self.encoding is Encoding.FP8 and self.block_rows == self.block_columns == FP8_BLOCK
        return has_squares and self.first_row == 0 and self.columns % FP8_BLOCK == 0 and self.bias is None

    @property
    def tensors(self) -> list[Tensor]:
        return [field for field in self if isinstance(field, Tensor)]

    def rows(self, start: int, stop: int, step: int = 1) -> "Matrix":
        """A view of some outputs."""
        self._require_unpacked()
        if step != 1 and self.block_rows != 1:
            return self._with_scales_per_row().rows(start, stop, step)
        first_block, first_row = divmod(start + self.first_row, self.block_rows)
        end_block = math.ceil((stop + self.first_row) / self.block_rows)
        blocks = slice(first_block, end_block, step)
        return self._map_blocks(_PER_BLOCK + _PER_SUPER, lambda terms: terms[blocks])._replace(
            weight=self.weight[start:stop:step],
            bias=None if self.bias is None else self.bias[start:stop:step].contiguous(),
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
        if self.order is not None:
            raise ValueError("A matrix with an order cannot be cut by its inputs. Cut it first.")
        per_byte = self.encoding.values_per_byte
        matrix, block_columns = self._cut_blocks(_PER_BLOCK, self.block_columns, start, stop)
        matrix, super_columns = matrix._cut_blocks(_PER_SUPER, self.super_columns or self.columns, start, stop)
        return matrix._replace(
            weight=self.weight[:, start // per_byte : math.ceil(stop / per_byte)],
            bias=bias,
            columns=stop - start,
            block_columns=block_columns,
            super_columns=self.super_columns and super_columns,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """The same matrix, with `change` applied to each of its tensors."""
        fields: list[Any] = [change(field) if isinstance(field, Tensor) else field for field in self]
        return Matrix(*fields)

    def without_rows(self) -> "Matrix":
        """A repacked matrix that holds nothing twice. What it gives up keeps its dtype and its number of rows."""
        return self._map_blocks(("weight", *_PER_BLOCK, *_PER_SUPER), lambda tensor: tensor.new_empty(len(tensor), 0))

    def _map_blocks(self, names: Sequence[str], change: Callable[[Tensor], Tensor]) -> "Matrix":
        tensors = {name: getattr(self, name) for name in names}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors.items() if tensor is not None}
        return self._replace(**changed)

    def _cut_blocks(self, names: Sequence[str], width: int, start: int, stop: int) -> tuple["Matrix", int]:
        """Also gives the blocks' new width: a cut inside one leaves narrower ones, several to one stored scale."""
        within_one_block = start // width == (stop - 1) // width
        if within_one_block or start % width == 0:
            return self._map_blocks(names, lambda terms: terms[:, start // width : math.ceil(stop / width)]), width
        narrower = math.gcd(width, start)
        kept = [column // width for column in range(start, stop, narrower)]
        return self._map_blocks(names, lambda terms: terms[:, kept]), narrower

    def _require_unpacked(self) -> None:
        if self.packed is not None:
            raise ValueError("A repacked matrix cannot be cut. Cut it first.")

    def _with_scales_per_row(self) -> "Matrix":
        def spread(terms: Tensor) -> Tensor:
            return terms.repeat_interleave(self.block_rows, dim=0)[self.first_row :][: len(self.weight)]

        return self._map_blocks(_PER_BLOCK + _PER_SUPER, spread)._replace(block_rows=1, first_row=0)


def side_by_side(matrices: Sequence[Matrix]) -> Matrix | None:
    """A copy with the outputs of all of them in turn, or None if they are not stored alike, in whole blocks."""

    def layout(matrix: Matrix) -> list[object]:
        return [(field.dtype, field.shape[1:]) if isinstance(field, Tensor) else field for field in matrix]

    first = matrices[0]
    has_whole_blocks = not first.first_row and all(len(one.weight) % one.block_rows == 0 for one in matrices[:-1])
    is_alike = all(layout(one) == layout(first) for one in matrices)
    if not (has_whole_blocks and is_alike and first.order is None and first.packed is None):
        return None
    fields: list[Any] = [
        torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0] for parts in zip(*matrices, strict=True)
    ]
    return Matrix(*fields)
