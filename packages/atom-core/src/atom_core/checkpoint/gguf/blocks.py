"""Takes apart GGML's blocks, in which scales and codes alternate, into the tensors of a Matrix.

Each type's function gets the indices of its fields' bits, as [bytes, 8], and says which of them make up each tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.checkpoint.gguf import grids
from atom_core.kernels.bits import BitSelection, bit_indices, widened
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix

_BLOCK = 32
_SUPER_BLOCK = 256


class _Part(NamedTuple):
    """What one block gives to one of the tensors."""

    selection: BitSelection
    dtype: torch.dtype
    finish: Callable[[Tensor], Tensor] | None = None
    """What is left to do with the selected values [blocks, count]. It may overwrite them."""


class _Parts(NamedTuple):
    codes: _Part
    scales: _Part
    mins: _Part | None = None
    super_scales: _Part | None = None
    super_mins: _Part | None = None
    signs: _Part | None = None
    """Bits that join the codes."""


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
    return _half(field)._replace(finish=Tensor.neg_)


def _divided_half(field: Tensor, divisor: int) -> _Part:
    """In float32, since a small float16 would lose bits."""
    return _half(field)._replace(finish=lambda halves: halves.float().div_(divisor))


def _bytes(*planes: Tensor) -> _Part:
    """Small integers, from their lowest bits to their highest."""
    return _as(torch.int8, widened(torch.cat(planes, dim=1), 8))


def _centred_bytes(low: Tensor, high: Tensor) -> _Part:
    return _bytes(low, high)._replace(finish=lambda values: values.sub_(32))


def _odd_bytes(bits: Tensor) -> _Part:
    return _bytes(bits)._replace(finish=lambda values: values.mul_(2).add_(1))


def _looked_up(table: Callable[[], Tensor], *planes: Tensor) -> _Part:
    def look_up(indices: Tensor) -> Tensor:
        return table().to(indices.device).index_select(0, indices.flatten())

    return _as(torch.int32, widened(torch.cat(planes, dim=1), 32))._replace(finish=look_up)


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
        return _bytes(torch.cat([first[:, :6], last]))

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


def _q2_k(terms: Tensor, codes: Tensor, super_scale: Tensor, super_min: Tensor) -> _Parts:
    scales, mins = map(_bytes, terms.chunk(2, dim=1))
    return _Parts(_codes(_planes(codes, run=32, bits=2)), scales, mins, _half(super_scale), _half(super_min))


def _q3_k(high: Tensor, low: Tensor, low_scales: Tensor, high_scales: Tensor, super_scale: Tensor) -> _Parts:
    codes = _codes(_planes(low, run=32, bits=2), _planes(high, run=32, bits=1))
    scales = _centred_bytes(_planes(low_scales, run=8, bits=4), _planes(high_scales, run=4, bits=2))
    return _Parts(codes, scales, super_scales=_half(super_scale))


def _iq4_xs(super_scale: Tensor, high_scales: Tensor, low_scales: Tensor, codes: Tensor) -> _Parts:
    scales = _centred_bytes(low_scales.view(-1, 4), high_scales.view(-1, 2))
    return _Parts(_codes(_planes(codes, run=16, bits=4)), scales, super_scales=_half(super_scale))


@functools.cache
def _every_unsigned_e4m3() -> Tensor:
    """GGML ignores the sign, and takes the code of NaN for zero."""
    return torch.arange(128, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).bfloat16().nan_to_num()


def _nvfp4(scales: Tensor, codes: Tensor) -> _Parts:
    return _Parts(_codes(_planes(codes, run=8, bits=4)), _looked_up(_every_unsigned_e4m3, scales[:, :7]))


def _tq2_0(codes: Tensor, scale: Tensor) -> _Parts:
    return _Parts(_codes(_planes(codes, run=32, bits=2)), _half(scale))


def _tq1_0(first: Tensor, second: Tensor, last: Tensor, scale: Tensor) -> _Parts:
    """A byte is a fraction of 256, and each of its first digits in base 3 is a code."""
    fields = ((first, 5), (second, 5), (last, 4))
    powers = [3**digit for field, digits in fields for digit in range(digits) for _ in field]

    def digits_of(fractions: Tensor) -> Tensor:
        codes = (fractions.mul_(fractions.new_tensor(powers)).short().mul_(3) >> 8).byte()
        return codes[:, 0::2] | codes[:, 1::2] << 4

    sources = _as(torch.uint8, torch.cat([field.repeat(digits, 1) for field, digits in fields]))
    return _Parts(sources._replace(finish=digits_of), _half(scale))


def _in_grid(
    kind: str, indices: Sequence[Tensor], scales: Tensor, super_scale: _Part, signs: Tensor | None = None
) -> _Parts:
    """An IQ type. Each row of `indices` selects a run of codes, and each of `signs` has those of eight."""
    runs = functools.partial(grids.runs, kind, BLOCK_TYPES[kind].encoding)
    return _Parts(
        _looked_up(runs, *indices),
        _odd_bytes(scales),
        super_scales=super_scale,
        signs=None if signs is None else _looked_up(functools.partial(grids.signs, signs.shape[1]), signs),
    )


def _signs_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    """Each 32 bits are four times seven signs, and a scale."""
    signs, scales = words.reshape(-1, 32).split_with_sizes([28, 4], dim=1)
    return signs.reshape(-1, 7), scales


def _iq3_s(super_scale: Tensor, low: Tensor, high: Tensor, signs: Tensor, scales: Tensor) -> _Parts:
    return _in_grid("IQ3_S", [low, high.view(-1, 1)], scales.view(-1, 4), _half(super_scale), signs)


def _iq3_xxs(super_scale: Tensor, indices: Tensor, words: Tensor) -> _Parts:
    signs, scales = _signs_and_scales(words)
    return _in_grid("IQ3_XXS", [indices], scales, _divided_half(super_scale, 4), signs)


def _iq2_s(super_scale: Tensor, low: Tensor, signs: Tensor, high: Tensor, scales: Tensor) -> _Parts:
    return _in_grid("IQ2_S", [low, high.view(-1, 2)], scales.view(-1, 4), _divided_half(super_scale, 8), signs)


def _iq2_xs(super_scale: Tensor, runs: Tensor, scales: Tensor) -> _Parts:
    indices, signs = runs.view(-1, 16).split_with_sizes([9, 7], dim=1)
    return _in_grid("IQ2_XS", [indices], scales.view(-1, 4), _divided_half(super_scale, 8), signs)


def _iq2_xxs(super_scale: Tensor, groups: Tensor) -> _Parts:
    indices, words = groups.view(-1, 64).chunk(2, dim=1)
    signs, scales = _signs_and_scales(words)
    return _in_grid("IQ2_XXS", [indices.reshape(-1, 8)], scales, _divided_half(super_scale, 8), signs)


def _iq1_s(super_scale: Tensor, low: Tensor, groups: Tensor) -> _Parts:
    high, scales, shift = groups.view(-1, 16).split_with_sizes([12, 3, 1], dim=1)
    indices = [low, high.reshape(-1, 3), shift.repeat_interleave(4, dim=0)]
    return _in_grid("IQ1_S", indices, scales, _divided_half(super_scale, 8))


def _iq1_m(low: Tensor, high: Tensor, terms: Tensor) -> _Parts:
    scales, super_scale = terms.view(-1, 16).split_with_sizes([12, 4], dim=1)
    return _in_grid("IQ1_M", [low, high.view(-1, 4)], scales.reshape(-1, 3), _divided_half(super_scale, 8))


BLOCK_TYPES: dict[str, BlockType] = {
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
    "NVFP4": BlockType(Encoding.FP4, (4, 32), _nvfp4, block_columns=16),
    "Q3_K": BlockType(Encoding.OFFSET_INT3, (32, 64, 8, 4, 2), _q3_k, block_columns=16),
    "Q2_K": BlockType(Encoding.UINT2, (16, 64, 2, 2), _q2_k, block_columns=16),
    "TQ2_0": BlockType(Encoding.TERNARY, (64, 2), _tq2_0, block_columns=256),
    "TQ1_0": BlockType(Encoding.TERNARY, (32, 16, 4, 2), _tq1_0, block_columns=256),
    "IQ4_XS": BlockType(Encoding.NONLINEAR4, (2, 2, 4, 128), _iq4_xs),
    "IQ3_S": BlockType(Encoding.ODD4, (2, 64, 8, 32, 4), _iq3_s),
    "IQ3_XXS": BlockType(Encoding.QUADS, (2, 64, 32), _iq3_xxs),
    "IQ2_S": BlockType(Encoding.OCTETS, (2, 32, 32, 8, 8), _iq2_s, block_columns=16),
    "IQ2_XS": BlockType(Encoding.OCTETS, (2, 64, 8), _iq2_xs, block_columns=16),
    "IQ2_XXS": BlockType(Encoding.OCTETS, (2, 64), _iq2_xxs),
    "IQ1_M": BlockType(Encoding.TERNARY_OCTETS, (32, 16, 8), _iq1_m, block_columns=16),
    "IQ1_S": BlockType(Encoding.TERNARY_OCTETS, (2, 32, 16), _iq1_s),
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
        values = layout.select_bits(blocks, part.selection).view(part.dtype)
        return (part.finish(values) if part.finish else values).view(len(rows), -1)

    codes = unpack(parts.codes).view(torch.uint8)
    if parts.signs:
        codes |= unpack(parts.signs).view(torch.uint8)
    return Matrix(
        weight=codes,
        scales=unpack(parts.scales),
        mins=unpack(parts.mins) if parts.mins else None,
        super_scales=unpack(parts.super_scales) if parts.super_scales else None,
        super_mins=unpack(parts.super_mins) if parts.super_mins else None,
        encoding=block_type.encoding,
        columns=columns,
        block_columns=block_type.block_columns,
        super_columns=_SUPER_BLOCK if parts.super_scales else 0,
        codebook=grids.codebook(kind, block_type.encoding) if encoding_spec(block_type.encoding).run else None,
    )
