"""Takes apart GGML's blocks, in which scales and codes alternate, into the tensors of a Matrix."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix

_BLOCK = 32
_SUPER_BLOCK = 256


class _Parts(NamedTuple):
    """Each is [blocks, ...]. Codes of four bits are already two to a byte."""

    codes: Tensor
    scales: Tensor
    mins: Tensor | None = None
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None


class BlockType(NamedTuple):
    """One of GGML's types."""

    encoding: Encoding
    field_bytes: tuple[int, ...]
    """The sizes of a block's fields, which `split` takes in this order."""
    split: Callable[..., _Parts]
    block_columns: int = _BLOCK

    def matrix(self, rows: Tensor, columns: int) -> Matrix:
        """`rows` are [outputs, bytes]. Nothing in the result is a view of them."""
        blocks = rows.view(-1, sum(self.field_bytes))
        parts = self.split(*blocks.split_with_sizes(self.field_bytes, dim=1))

        def by_row(part: Tensor | None) -> Tensor | None:
            return None if part is None else part.view(len(rows), -1)

        return Matrix(
            weight=parts.codes.view(len(rows), -1),
            scales=by_row(parts.scales),
            mins=by_row(parts.mins),
            super_scales=by_row(parts.super_scales),
            super_mins=by_row(parts.super_mins),
            encoding=self.encoding,
            columns=columns,
            block_columns=self.block_columns,
            super_columns=0 if parts.super_scales is None else _SUPER_BLOCK,
        )


def _copy(field: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(dtype)


def _half(field: Tensor) -> Tensor:
    return _copy(field, torch.float16)


def _planes(field: Tensor, run: int, bits: int) -> Tensor:
    """One code to a byte. Each `run` bytes hold that many codes in their lowest bits, then the next in those above."""
    runs = _copy(field).view(-1, run)
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=1).view(len(field), -1)


def _nibbles(field: Tensor, run: int) -> Tensor:
    """As `_planes`, but with consecutive codes sharing a byte."""
    pairs = _copy(field, torch.int16).view(-1, run // 2)
    planes = (pairs & 0x0F0F, pairs >> 4 & 0x0F0F)
    return torch.stack([(plane | plane >> 4).to(torch.uint8) for plane in planes], dim=1)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    codes: Tensor = _planes(low, run=16, bits=4) | _planes(high, run=1, bits=1) << 4
    return codes


def _q8_0(scale: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_copy(codes), _half(scale))


def _q4_0(scale: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_nibbles(codes, run=16), _half(scale))


def _q4_1(scale: Tensor, lowest: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_nibbles(codes, run=16), _half(scale), mins=-_half(lowest))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> _Parts:
    return _Parts(_five_bits(high, low), _half(scale))


def _q5_1(scale: Tensor, lowest: Tensor, high: Tensor, low: Tensor) -> _Parts:
    return _Parts(_five_bits(high, low), _half(scale), mins=-_half(lowest))


def _mxfp4(power: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_nibbles(codes, run=16), _copy(power))


def _with_six_bit_terms(codes: Tensor, super_scale: Tensor, super_min: Tensor, terms: Tensor) -> _Parts:
    """Twelve bytes hold eight scales and eight mins. The last four of each have their top bits above the first four."""
    scales, mins, low_bits = (_copy(third, torch.int32) for third in terms.chunk(3, dim=1))

    def all_eight(first: Tensor, last_low: Tensor) -> Tensor:
        last = last_low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return torch.cat([first & 0x3F3F3F3F, last], dim=1).view(torch.int8)

    return _Parts(
        codes, all_eight(scales, low_bits), all_eight(mins, low_bits >> 4), _half(super_scale), _half(super_min)
    )


def _q4_k(super_scale: Tensor, super_min: Tensor, terms: Tensor, codes: Tensor) -> _Parts:
    return _with_six_bit_terms(_nibbles(codes, run=32), super_scale, super_min, terms)


def _q5_k(super_scale: Tensor, super_min: Tensor, terms: Tensor, high: Tensor, low: Tensor) -> _Parts:
    codes = _planes(low, run=32, bits=4) | _planes(high, run=32, bits=1) << 4
    return _with_six_bit_terms(codes, super_scale, super_min, terms)


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, super_scale: Tensor) -> _Parts:
    codes = _planes(low, run=64, bits=4) | _planes(high, run=32, bits=2) << 4
    return _Parts(codes, _copy(scales, torch.int8), super_scales=_half(super_scale))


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
_BYTES_AT_A_TIME = 1 << 20


def to_matrix(kind: str, rows: Tensor, columns: int) -> Matrix:
    """A few rows at a time, so that the steps in between stay in the cache, and take no memory to speak of."""
    step = max(1, _BYTES_AT_A_TIME // rows.shape[1])
    first = BLOCK_TYPES[kind].matrix(rows[:step], columns)
    if len(rows) <= step:
        return first
    whole = first.map(lambda tensor: tensor.new_empty(len(rows), tensor.shape[1]))
    for start in range(0, len(rows), step):
        piece = BLOCK_TYPES[kind].matrix(rows[start : start + step], columns) if start else first
        for target, source in zip(whole.tensors, piece.tensors, strict=True):
            target[start : start + step] = source
    return whole
