"""GPTQ's and AWQ's matrices, which are stored with their inputs first, in 32-bit words of 4 or 8 bits a weight.

GPTQ packs a word along the inputs, and AWQ along the outputs. Both pack their zero points along the outputs.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch, Shape
from atom_core.checkpoint.formats import Packing
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.checkpoint.stored import StoredMatrix
from atom_core.errors import cannot_load
from atom_core.kernels.features import Feature
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import BLOCK_UNIT, Encoding, Matrix

# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class _Words(StoredMatrix):
    module: str
    packing: Packing
    bits: int
    group_size: int
    has_group_ids: bool
    stray_bias: str | None
    """Older tools give every layer a bias, even where the model has none."""

    @property
    def column_unit(self) -> int:
        return BLOCK_UNIT if self.group_size < self.shape[-1] else 8 // self.bits

    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        sources = [fetch(f"{self.module}.{part}") for part in ("qweight", "scales", "qzeros")]
        bias = fetch(self.bias) if self.bias else None
        if self.stray_bias and fetch(self.stray_bias).any():
            bias = fetch(self.stray_bias)
        group_ids = fetch(f"{self.module}.g_idx") if self.has_group_ids else None
        return [LazyMatrix(functools.partial(self._convert, bias, *sources), sources, group_ids)]

    def _convert(self, bias: Tensor | None, words: Tensor, scales: Tensor, zero_words: Tensor) -> Matrix:
        zeros = self._zeros(zero_words)
        return Matrix(
            weight=_awq_rows(words) if self.packing.method == "awq" else _transposed(words).view(torch.uint8),
            bias=bias,
            scales=_transposed(scales),
            zeros=None if self._is_symmetric(zeros) else zeros,
            encoding=Encoding.OFFSET_INT4 if self.bits == 4 else Encoding.OFFSET_INT8,
            columns=self.shape[-1],
            block_columns=self.group_size,
        )

    def _is_symmetric(self, zeros: Tensor) -> bool:
        """A symmetric zero point is the middle code, whichever version's way the file has stored it in."""
        if self.packing.symmetric is False:
            return False
        lowest, highest = map(int, zeros.aminmax())
        if self.packing.symmetric is None:
            return lowest == highest and abs(lowest) <= self.packing.zeros_less_one
        if lowest != highest:
            raise cannot_load(
                f"its quantization_config says that it is symmetric, but the zero points of {self.module} differ",
                'If it was quantized with zero points, set "sym" to false there.',
            )
        return True

    def _zeros(self, words: Tensor) -> Tensor:
        """[outputs, groups], counted from the middle code."""
        if self.packing.zeros_less_one:
            words = words + _ONE_IN_EACH_FIELD[self.bits]  # to the whole word, since a zero of 0 has borrowed
        fields = words[..., None] >> torch.arange(0, 32, self.bits, dtype=torch.int32) & (1 << self.bits) - 1
        if self.packing.method == "awq":
            fields = fields[..., _AWQ_NIBBLES]
        return _transposed((fields.flatten(1) - (1 << self.bits - 1)).to(torch.int8))


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.T.clone(memory_format=torch.contiguous_format)


def _awq_rows(words: Tensor) -> Tensor:
    """[inputs, outputs / 8] words become [outputs, inputs / 2] bytes."""
    even_inputs, odd_inputs = words.view(torch.uint8).unflatten(0, (-1, 2)).unbind(1)
    of_low_nibbles = _transposed(even_inputs & 0x0F | odd_inputs << 4)
    of_high_nibbles = _transposed(even_inputs >> 4 | odd_inputs & 0xF0)
    by_nibble = torch.stack([of_low_nibbles, of_high_nibbles], dim=1).view(words.shape[1], 8, -1)
    return by_nibble[:, _AWQ_NIBBLES].flatten(0, 1)


def value_name(stem: str) -> str:
    """What a matrix's values are called."""
    return f"{stem.removesuffix('.weight')}.qweight"


def claim(claims: Claims, stem: str, shape: Shape, bias: str | None) -> StoredMatrix:
    """Takes a matrix's tensors. Their shapes decide its bits and its group size, which may differ by module."""
    packing = claims.weight_format.packing
    assert packing
    module = stem.removesuffix(".weight")
    values = value_name(stem)
    rows, columns = shape
    is_awq = packing.method == "awq"
    stored_bits: dict[Shape, int] = {(columns // 8, rows): 4, (columns // 4, rows): 8}
    bits = 4 if is_awq else stored_bits.get(claims.stored[values].shape, packing.bits)
    per_word = 32 // bits
    group_size = _group_size(claims, f"{module}.scales", columns, packing.group_size or columns)
    num_groups = -(-columns // group_size)

    if rows % per_word or columns % (2 if is_awq else per_word):
        claims.report("Matrices that do not fill whole words", values)
    if group_size < columns and group_size % BLOCK_UNIT:
        claims.report(f"Groups that are no multiple of {BLOCK_UNIT} columns", values)
    claims.take(values, [torch.int32], (columns, rows // per_word) if is_awq else (columns // per_word, rows))
    claims.take(f"{module}.scales", FLOAT_DTYPES, (num_groups, rows))
    claims.take(f"{module}.qzeros", [torch.int32], (num_groups, rows // per_word))
    has_group_ids = packing.reordered or f"{module}.g_idx" in claims.stored
    if has_group_ids:
        claims.take(f"{module}.g_idx", (torch.int32, torch.int64), (columns,))
    stray_bias = f"{module}.bias" if not bias and f"{module}.bias" in claims.stored else None
    if stray_bias:
        claims.take(stray_bias, FLOAT_DTYPES, (rows,))
    claims.needs[Feature.CONVERTED_WEIGHTS] = packing.method.upper()
    return _Words(shape, values, bias, module, packing, bits, group_size, has_group_ids, stray_bias)


def _group_size(claims: Claims, scales: str, columns: int, declared: int) -> int:
    stored_shape = claims.stored[scales].shape if scales in claims.stored else ()
    num_groups = stored_shape[0] if stored_shape else 0
    if num_groups in (0, -(-columns // declared)) or columns % num_groups:
        return declared
    return columns // num_groups
