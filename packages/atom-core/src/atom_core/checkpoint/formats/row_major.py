"""Matrices that are stored row by row, beside any scales: unquantized ones, and all formats but GPTQ, AWQ and GGUF."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch, Shape, same_but_for_ones
from atom_core.checkpoint.formats.stored_matrix import StoredMatrix
from atom_core.checkpoint.formats.weight_format import Scheme
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.kernels.bits import BitSelection, bit_indices, widened
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.features import Feature
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import BLOCK_UNIT, Matrix

# What each format appends to the name that the unquantized weight would have.
_VALUES = ("", "_packed", "_blocks")
_SCALES = ("_scale", "_scale_inv", "_scales")
_ZEROS = "_zero_point"
_SHAPE = "_shape"
_GROUP_IDS = "_g_idx"
_GLOBAL_FACTOR = "_scale_2"
_GLOBAL_DIVISOR = "_global_scale"
_POWER_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_LOOKUPS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class _Plain(StoredMatrix):
    transposed: bool

    @property
    def column_unit(self) -> int:
        return 1

    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        values = fetch(self.values)
        weights = (values.mT.contiguous() if self.transposed else values).view(-1, *self.shape[-2:])
        biases = fetch(self.bias).view(len(weights), -1) if self.bias else [None] * len(weights)
        return [LazyMatrix.of(Matrix(weight, bias)) for weight, bias in zip(weights, biases, strict=True)]


@dataclass(frozen=True)
class _Quantized(StoredMatrix):
    scheme: Scheme
    scales: str
    zeros: str | None
    group_ids: str | None
    global_scale: str | None
    transposed: bool
    """Whether the values and their scales are stored with their inputs first."""

    @property
    def column_unit(self) -> int:
        spans_row = (self.scheme.block_columns or self.shape[-1]) >= self.shape[-1]
        return self.scheme.encoding.values_per_byte if spans_row else BLOCK_UNIT

    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        views = self._views(fetch)
        count = len(views)
        absent = [None] * count
        zeros = fetch(self.zeros).view(count, -1) if self.zeros else absent
        factors = _global_factors(fetch, self.global_scale).view(count) if self.global_scale else absent
        group_ids = fetch(self.group_ids) if self.group_ids else None
        is_converted = self.global_scale or self.group_ids or self.transposed
        return [
            LazyMatrix(
                functools.partial(self._read, view, own_zeros, factor), view.tensors if is_converted else (), group_ids
            )
            for view, own_zeros, factor in zip(views, zeros, factors, strict=True)
        ]

    def _views(self, fetch: Fetch) -> list[Matrix]:
        """Without their zero points, which may be packed."""
        rows, columns = self.shape[-2:]
        count = self.shape[0] if len(self.shape) == 3 else 1
        biases = fetch(self.bias).view(count, rows) if self.bias else [None] * count
        grid = (count, *_blocks(self.shape, self.scheme)[-2:])
        packed = self._outputs_first(fetch(self.values).view(torch.uint8), (count, rows, -1))
        scales = self._outputs_first(_as_bytes(fetch(self.scales)), grid)
        return [
            Matrix(
                weight=packed[i],
                bias=biases[i],
                scales=scales[i],
                encoding=self.scheme.encoding,
                columns=columns,
                block_rows=self.scheme.block_rows or rows,
                block_columns=self.scheme.block_columns or columns,
            )
            for i in range(count)
        ]

    def _outputs_first(self, stored: Tensor, shape: Shape) -> Tensor:
        view = stored.view(_as_stored(shape, self.transposed))
        return view.mT if self.transposed else view

    def _read(self, view: Matrix, stored_zeros: Tensor | None, factor: Tensor | None, layout: MemoryLayout) -> Matrix:
        matrix = view.map(Tensor.contiguous) if self.transposed else view
        if stored_zeros is not None:
            matrix = matrix._replace(zeros=_zeros(stored_zeros, matrix, layout))
        return matrix if factor is None else _with_global_scale(matrix, factor)


def value_names(stem: str) -> list[str]:
    """What a matrix's values may be called."""
    return [stem + suffix for suffix in _VALUES]


def claim(claims: Claims, stem: str, values: str, shape: Shape, bias: str | None, transposed: bool) -> StoredMatrix:
    """Takes a matrix's tensors, under the scheme of the checkpoint's format that they fit best."""
    stored = claims.stored.get(values)
    schemes = [scheme for scheme in claims.weight_format.schemes if stored and scheme.stored_dtype == stored.dtype]
    if transposed:
        # GPT-OSS's MXFP4 has its outputs first all the same. FP8 lies as the floats did. Nothing says how others lie.
        schemes = [scheme for scheme in schemes if values.endswith("_blocks") or scheme.encoding is Encoding.FP8]
    if stored is None or not schemes:
        claims.take(values, FLOAT_DTYPES, _as_stored(shape, transposed))
        return _Plain(shape, values, bias, transposed)

    if claims.weight_format.ignores(stored.name.rpartition(".")[0]):
        claims.report("Quantized, though quantization_config leaves them out", stored.name)
    scales = _first_stored(claims, stem, *_SCALES)
    transposed = transposed and not values.endswith("_blocks")

    def values_shape(scheme: Scheme) -> Shape:
        return _as_stored(_packed(values, shape, scheme), transposed)

    def scales_shape(scheme: Scheme) -> Shape:
        return _as_stored(_blocks(shape, scheme), transposed)

    def misfits(scheme: Scheme) -> tuple[bool, ...]:
        """A format may allow several schemes. The nearest to what is stored is the one to check against."""
        scales_fit = scales in claims.stored and same_but_for_ones(claims.stored[scales].shape, scales_shape(scheme))
        return (
            stored.shape != values_shape(scheme),
            not scales_fit,
            scheme.zeros != (stem + _ZEROS in claims.stored),
            scheme.reordered != (stem + _GROUP_IDS in claims.stored),
        )

    scheme = min(schemes, key=misfits)
    if not encoding_spec(scheme.encoding).on_gpus:
        claims.needs[Feature.CONVERTED_WEIGHTS] = f"{scheme.encoding.name} weights"
    claims.take(values, [scheme.stored_dtype], values_shape(scheme))
    claims.take(scales, _scale_dtypes(scheme), scales_shape(scheme), loose=True)
    if stem + _SHAPE in claims.stored:
        claims.take(stem + _SHAPE, (torch.int64, torch.int32), (len(shape),))
    return _Quantized(
        shape,
        values,
        bias,
        scheme,
        scales,
        zeros=_claim_zeros(claims, stem + _ZEROS, _blocks(shape, scheme), scheme) if scheme.zeros else None,
        group_ids=_claim_group_ids(claims, stem + _GROUP_IDS, shape, scheme),
        global_scale=_claim_global_scale(claims, stem, shape) if scheme.global_scale else None,
        transposed=transposed,
    )


def _as_stored(shape: Shape, transposed: bool) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def _first_stored(claims: Claims, stem: str, *suffixes: str) -> str:
    return next((stem + suffix for suffix in suffixes if stem + suffix in claims.stored), stem + suffixes[0])


def _scale_dtypes(scheme: Scheme) -> tuple[torch.dtype, ...]:
    if scheme.global_scale:
        return (torch.float8_e4m3fn,)
    return {Encoding.FP4: _POWER_DTYPES, Encoding.FP8: FLOAT_DTYPES + _POWER_DTYPES}.get(scheme.encoding, FLOAT_DTYPES)


def _claim_group_ids(claims: Claims, name: str, shape: Shape, scheme: Scheme) -> str | None:
    if not scheme.reordered:
        return None
    if len(shape) != 2:
        claims.report("Stacks of experts with reordered groups", name)
    claims.take(name, (torch.int32, torch.int64), shape[-1:])
    claims.needs[Feature.CONVERTED_WEIGHTS] = "reordered groups"
    return name


def _claim_global_scale(claims: Claims, stem: str, shape: Shape) -> str:
    name = _first_stored(claims, stem, _GLOBAL_FACTOR, _GLOBAL_DIVISOR)
    claims.take(name, FLOAT_DTYPES, shape[:-2], loose=True)
    claims.needs[Feature.CONVERTED_WEIGHTS] = "NVFP4"
    return name


def _global_factors(fetch: Fetch, name: str) -> Tensor:
    stored = fetch(name).float()
    return stored.reciprocal() if name.endswith(_GLOBAL_DIVISOR) else stored


def _with_global_scale(matrix: Matrix, factor: Tensor) -> Matrix:
    assert matrix.scales is not None
    factors = factor.repeat(len(matrix.weight), 1)
    return matrix._replace(scales=_to_bfloat16(matrix.scales), super_scales=factors, super_columns=matrix.columns)


def _to_bfloat16(e4m3: Tensor) -> Tensor:
    """It holds each exactly. Looking them up, a few at a time, is several times as fast as torch's conversion."""
    out = e4m3.new_empty(e4m3.numel(), dtype=torch.bfloat16)
    codes = e4m3.view(torch.uint8).flatten()
    for target, piece in zip(out.split(_LOOKUPS_AT_A_TIME), codes.split(_LOOKUPS_AT_A_TIME), strict=True):
        torch.index_select(_every_e4m3(), 0, piece.int(), out=target)
    return out.view(e4m3.shape)


@functools.cache
def _every_e4m3() -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).bfloat16()


def _blocks(shape: Shape, scheme: Scheme) -> Shape:
    """The shape of the scales."""
    *count, rows, columns = shape
    return (*count, -(-rows // (scheme.block_rows or rows)), -(-columns // (scheme.block_columns or columns)))


def _packed(name: str, shape: Shape, scheme: Scheme) -> Shape:
    """The shape of the stored values."""
    if name.endswith("_blocks"):
        return (*_blocks(shape, scheme), (scheme.block_columns or shape[-1]) // scheme.values_per_item)
    return (*shape[:-1], -(-shape[-1] // scheme.values_per_item))


def _as_bytes(scales: Tensor) -> Tensor:
    return scales.view(torch.uint8) if scales.dtype in _POWER_DTYPES else scales


def _claim_zeros(claims: Claims, name: str, blocks: Shape, scheme: Scheme) -> str:
    if name in claims.stored and claims.stored[name].dtype == scheme.stored_dtype == torch.int32:
        claims.take(name, [torch.int32], (*blocks[:-2], -(-blocks[-2] // scheme.values_per_item), blocks[-1]))
    else:
        claims.take(name, [torch.int8], blocks, loose=True)
    return name


def _zeros(stored: Tensor, matrix: Matrix, layout: MemoryLayout) -> Tensor:
    assert matrix.scales is not None
    rows, columns = matrix.scales.shape
    if stored.dtype == torch.int8:
        return stored.view(rows, columns)
    bits = encoding_spec(matrix.encoding).bits
    words = stored.view(-1, columns)
    unsigned = layout.select_bits(words.view(torch.uint8), _rows_of_zeros(bits, columns)).view(-1, columns)
    return (unsigned[:rows] - (1 << bits - 1)).view(torch.int8)


@functools.lru_cache(maxsize=16)
def _rows_of_zeros(bits: int, columns: int) -> BitSelection:
    """They are packed like the values, but down the rows. So a row of words becomes several rows of bytes."""
    fields = bit_indices(4 * columns).view(columns, -1, bits)
    return BitSelection.of(widened(fields.transpose(0, 1), 8))
