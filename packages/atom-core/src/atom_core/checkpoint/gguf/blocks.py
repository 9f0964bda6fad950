"""Takes apart GGML's blocks, in which scales and codes alternate, into the tensors of a Matrix.

Each type's function gets the indices of its fields' bits, as [bytes, 8], and says which of them make up each tensor.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.bits import BitSelection, bit_indices, widened
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix

_BLOCK = 32
_SUPER_BLOCK = 256


class _Part(NamedTuple):
    """What one block gives to one of the tensors."""

    selection: BitSelection
    dtype: torch.dtype
    is_negated: bool = False


class _Parts(NamedTuple):
    codes: _Part
    scales: _Part
    mins: _Part | None = None
    super_scales: _Part | None = None
    super_mins: _Part | None = None


class BlockType(NamedTuple):
    """One of GGML's types."""

    encoding: Encoding
    field_bytes: tuple[int, ...]
    """The sizes of a block's fields, which `split` takes in this order."""
    split: Callable[..., _Parts]
    block_columns: int = _BLOCK


def _as(dtype: torch.dtype, bits: Tensor) -> _Part:
    return _Part(BitSelection.of(bits), dtype)


def _half(field: Tensor) -> _Part:
    return _as(torch.float16, field)


def _negated_half(field: Tensor) -> _Part:
    return _half(field)._replace(is_negated=True)


def _planes(field: Tensor, run: int, bits: int) -> Tensor:
    """[codes, bits]. Each `run` bytes hold that many codes in their lowest bits, then the next in those above."""
    return field.view(-1, run, 8 // bits, bits).transpose(1, 2).reshape(-1, bits)


def _codes(*planes: Tensor) -> _Part:
    """From their lowest bits to their highest. A code takes a nibble if it fits one, and otherwise a byte."""
    bits = torch.cat(planes, dim=1)
    return _as(torch.uint8, widened(bits, 4 if bits.shape[1] <= 4 else 8))


def _five_bits(high: Tensor, low: Tensor) -> _Part:
    return _codes(_planes(low, run=16, bits=4), _planes(high, run=1, bits=1))


def _q8_0(scale: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_codes(codes), _half(scale))


def _q4_0(scale: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_codes(_planes(codes, run=16, bits=4)), _half(scale))


def _q4_1(scale: Tensor, lowest: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_codes(_planes(codes, run=16, bits=4)), _half(scale), mins=_negated_half(lowest))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> _Parts:
    return _Parts(_five_bits(high, low), _half(scale))


def _q5_1(scale: Tensor, lowest: Tensor, high: Tensor, low: Tensor) -> _Parts:
    return _Parts(_five_bits(high, low), _half(scale), mins=_negated_half(lowest))


def _mxfp4(power: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_codes(_planes(codes, run=16, bits=4)), _as(torch.uint8, power))


def _with_six_bit_terms(codes: _Part, super_scale: Tensor, super_min: Tensor, terms: Tensor) -> _Parts:
    """Twelve bytes hold eight scales and eight mins. The last four of each have their top bits above the first four."""
    scales, mins, low_bits = terms.chunk(3)

    def all_eight(first: Tensor, last_low: Tensor) -> _Part:
        last = torch.cat([last_low, first[:, 6:]], dim=1)
        return _as(torch.int8, widened(torch.cat([first[:, :6], last]), 8))

    return _Parts(
        codes,
        all_eight(scales, low_bits[:, :4]),
        all_eight(mins, low_bits[:, 4:]),
        _half(super_scale),
        _half(super_min),
    )


def _q4_k(super_scale: Tensor, super_min: Tensor, terms: Tensor, codes: Tensor) -> _Parts:
    return _with_six_bit_terms(_codes(_planes(codes, run=32, bits=4)), super_scale, super_min, terms)


def _q5_k(super_scale: Tensor, super_min: Tensor, terms: Tensor, high: Tensor, low: Tensor) -> _Parts:
    codes = _codes(_planes(low, run=32, bits=4), _planes(high, run=32, bits=1))
    return _with_six_bit_terms(codes, super_scale, super_min, terms)


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, super_scale: Tensor) -> _Parts:
    codes = _codes(_planes(low, run=64, bits=4), _planes(high, run=32, bits=2))
    return _Parts(codes, _as(torch.int8, scales), super_scales=_half(super_scale))


BLOCK_TYPES = {
    "Q8_0": BlockType(Encoding.INT8, (2, 32), _q8_0),
    "Q4_0": BlockType(Encoding.OFFSET_INT4, (2, 16), _q4_0),
    "Q4_1": BlockType(Encoding.UINT4, (2, 2, 16), _q4_1),
    "Q5_0": BlockType(Encoding.OFFSET_INT5, (2, 4, 16), _q5_0),
    "Q5_1": BlockType(Encoding.UINT5, (2, 2, 4, 16), _q5_1),
    "Q4_K": BlockType(Encoding.UINT4, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(Encoding.UINT5, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(Encoding.OFFSET_INT6, (128, 64, 16, 2), _q6_k, block_columns=16),
    "IQ4_NL": BlockType(Encoding.NONLINEAR4, (2, 16), _q4_0),
    "MXFP4": BlockType(Encoding.FP4, (1, 16), _mxfp4),
}


@functools.cache
def _parts_of(block_type: BlockType) -> _Parts:
    sizes = block_type.field_bytes
    return block_type.split(*bit_indices(sum(sizes)).split_with_sizes(sizes))


def to_matrix(kind: str, rows: Tensor, columns: int, layout: MemoryLayout) -> Matrix:
    """`rows` are [outputs, bytes]. Nothing in the result is a view of them."""
    block_type = BLOCK_TYPES[kind]
    parts = _parts_of(block_type)
    blocks = rows.view(-1, sum(block_type.field_bytes))

    def unpack(part: _Part) -> Tensor:
        tensor = layout.select_bits(blocks, part.selection).view(part.dtype).view(len(rows), -1)
        return tensor.neg_() if part.is_negated else tensor

    return Matrix(
        weight=unpack(parts.codes),
        scales=unpack(parts.scales),
        mins=unpack(parts.mins) if parts.mins else None,
        super_scales=unpack(parts.super_scales) if parts.super_scales else None,
        super_mins=unpack(parts.super_mins) if parts.super_mins else None,
        encoding=block_type.encoding,
        columns=columns,
        block_columns=block_type.block_columns,
        super_columns=_SUPER_BLOCK if parts.super_scales else 0,
    )
