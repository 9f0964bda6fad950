"""Rearranges the bits of each row in the same way, which is most of what it takes to unpack a weight format.

A format's reader says where each bit comes from, and a back end's layout moves them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ZERO = -1
"""In place of a bit's index, it stands for a bit that is clear."""

_BYTES_AT_A_TIME = 1 << 20


def bit_indices(num_bytes: int) -> Tensor:
    """[num_bytes, 8]: the index of each bit of a row, lowest first. Rearrange them to describe a selection."""
    return torch.arange(8 * num_bytes, dtype=torch.int32, device="cpu").view(num_bytes, 8)


def widened(bits: Tensor, width: int) -> Tensor:
    """The indices [..., bits] of some numbers, with clear bits above each."""
    return functional.pad(bits, (0, width - bits.shape[-1]), value=ZERO)


class BitSelection(NamedTuple):
    """Each byte of the output is the OR of its moves, and a move is `row[source] << shift & mask`."""

    moves: Tensor
    """int32 [moves, output bytes, 3]: the source, the shift, which goes right if negative, and the mask."""

    @classmethod
    def of(cls, bits: Tensor) -> "BitSelection":
        """`bits` has the index in the input of each bit of the output, in order and in any shape."""
        indices = widened(bits.flatten().int(), bits.numel() + -bits.numel() % 8).view(-1, 8)
        places = bit_indices(1)
        sources = indices >> 3
        shifts = places - (indices & 7)
        is_pending = indices != ZERO
        moves: list[Tensor] = []
        while not moves or is_pending.any():
            first = is_pending.byte().argmax(dim=1, keepdim=True)
            source = sources.gather(1, first).clamp(min=0)
            shift = shifts.gather(1, first)
            is_moved = is_pending & (sources == source) & (shifts == shift)
            mask = (is_moved.int() << places).sum(dim=1, keepdim=True, dtype=torch.int32)
            moves.append(torch.cat([source, shift, mask], dim=1))
            is_pending &= ~is_moved
        return cls(torch.stack(moves))

    @property
    def num_bytes(self) -> int:
        """Of a row of the output."""
        return self.moves.shape[1]


def select_bits(rows: Tensor, selection: BitSelection) -> Tensor:
    """The definition, in torch. It takes a few rows at a time, so that the steps in between take little memory."""
    out = rows.new_zeros(len(rows), selection.num_bytes)
    step = max(1, _BYTES_AT_A_TIME // selection.num_bytes)
    for move in selection.moves:
        source, shift, mask = move.unbind(dim=1)
        left = shift.clamp(min=0).byte()
        right = (-shift).clamp(min=0).byte()
        for target, piece in zip(out.split(step), rows.split(step), strict=True):
            target |= piece[:, source] << left >> right & mask.byte()
    return out
