"""Finds the tensors that make up one matrix, or a stack of them, in whichever format they are stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch, Shape, same_but_for_ones
from atom_core.checkpoint.formats import Scheme
from atom_core.errors import UnsupportedError
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import BLOCK_UNIT, Encoding, Matrix

# What each format appends to the name that the unquantized weight would have.
_VALUES = ("", "_packed", "_blocks")
_SCALES = ("_scale", "_scale_inv", "_scales")
_ZEROS = "_zero_point"
_SHAPE = "_shape"
_POWER_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class StoredMatrix:
    """`shape` is [outputs, inputs], or [count, outputs, inputs] for a stack."""

    shape: Shape
    values: str
    bias: str | None
    scheme: Scheme | None = None
    scales: str = ""
    zeros: str = ""
    transposed: bool = False

    def check_shard(self, inputs: int) -> None:
        """Raise unless ranks can each take a shard of this many inputs."""
        if self.scheme is None or inputs == self.shape[-1]:
            return
        spans_row = (self.scheme.block_columns or self.shape[-1]) >= self.shape[-1]
        unit = self.scheme.encoding.values_per_byte if spans_row else BLOCK_UNIT
        if inputs % unit:
            raise UnsupportedError(
                f"ATOM would give each rank {inputs} columns of {self.values}, but its format divides only by {unit}. "
                "Use a TP size that `atom inspect` lists, or expert parallelism."
            )

    def bind(self, fetch: Fetch) -> list[Matrix]:
        """Views of the file, one per matrix. Only transposed weights and packed zero points are copied."""
        rows, columns = self.shape[-2:]
        count = self.shape[0] if len(self.shape) == 3 else 1
        values = fetch(self.values)
        biases = fetch(self.bias).view(count, rows) if self.bias else [None] * count
        if self.scheme is None:
            weights = (values.mT.contiguous() if self.transposed else values).view(count, rows, columns)
            return [Matrix(weight, bias) for weight, bias in zip(weights, biases, strict=True)]

        grid = (count, *_blocks(self.shape, self.scheme)[-2:])
        packed = values.view(count, rows, -1).view(torch.uint8)
        scales = _as_bytes(fetch(self.scales).view(grid))
        zeros = _zeros(fetch(self.zeros), self.scheme, grid) if self.zeros else [None] * count
        return [
            Matrix(
                weight=packed[i],
                bias=biases[i],
                scales=scales[i],
                zeros=zeros[i],
                encoding=self.scheme.encoding,
                columns=columns,
                block_rows=self.scheme.block_rows or rows,
                block_columns=self.scheme.block_columns or columns,
            )
            for i in range(count)
        ]


def stored_name(claims: Claims, stem: str) -> str | None:
    """The name of a matrix's values, if the checkpoint has them."""
    return next((stem + suffix for suffix in _VALUES if stem + suffix in claims.stored), None)


def is_quantized(claims: Claims, stem: str) -> bool:
    """Whether a matrix is stored, and in another type than a float of 16 or 32 bits."""
    values = stored_name(claims, stem)
    return values is not None and claims.stored[values].dtype not in FLOAT_DTYPES


def claim_matrix(claims: Claims, stem: str, shape: Shape, bias: str | None, transposed: bool = False) -> StoredMatrix:
    """`stem` is the unquantized weight's name. If it is `transposed`, it is stored with its inputs first."""
    if bias:
        claims.take(bias, FLOAT_DTYPES, shape[:-1])
    values = stored_name(claims, stem) or stem
    stored = claims.stored.get(values)
    schemes = [scheme for scheme in claims.weight_format.schemes if stored and scheme.stored_dtype == stored.dtype]
    if transposed:
        # Only MXFP4 has a known orientation there, and a square matrix would not show a wrong guess.
        schemes = [scheme for scheme in schemes if values.endswith("_blocks")]
    if stored is None or not schemes:
        claims.take(values, FLOAT_DTYPES, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        return StoredMatrix(shape, values, bias, transposed=transposed)

    if claims.weight_format.ignores(stored.name.rpartition(".")[0]):
        claims.report("Quantized, though quantization_config leaves them out", stored.name)
    scales = next((stem + suffix for suffix in _SCALES if stem + suffix in claims.stored), stem + _SCALES[0])

    def misfits(scheme: Scheme) -> tuple[bool, bool, bool]:
        """A format may allow several schemes. The nearest to what is stored is the one to check against."""
        scales_fit = scales in claims.stored and same_but_for_ones(claims.stored[scales].shape, _blocks(shape, scheme))
        return (
            stored.shape != _packed(values, shape, scheme),
            not scales_fit,
            scheme.zeros != (stem + _ZEROS in claims.stored),
        )

    scheme = min(schemes, key=misfits)
    claims.take(values, [scheme.stored_dtype], _packed(values, shape, scheme))
    scale_dtypes = {Encoding.FP4: _POWER_DTYPES, Encoding.FP8: FLOAT_DTYPES + _POWER_DTYPES}.get(
        scheme.encoding, FLOAT_DTYPES
    )
    claims.take(scales, scale_dtypes, _blocks(shape, scheme), loose=True)
    if stem + _SHAPE in claims.stored:
        claims.take(stem + _SHAPE, (torch.int64, torch.int32), (len(shape),))
    if scheme.zeros:
        _claim_zeros(claims, stem + _ZEROS, _blocks(shape, scheme), scheme)
    return StoredMatrix(shape, values, bias, scheme, scales, stem + _ZEROS if scheme.zeros else "")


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


def _claim_zeros(claims: Claims, name: str, blocks: Shape, scheme: Scheme) -> None:
    if name in claims.stored and claims.stored[name].dtype == scheme.stored_dtype == torch.int32:
        claims.take(name, [torch.int32], (*blocks[:-2], -(-blocks[-2] // scheme.values_per_item), blocks[-1]))
    else:
        claims.take(name, [torch.int8], blocks, loose=True)


def _zeros(stored: Tensor, scheme: Scheme, grid: Shape) -> Tensor:
    if stored.dtype == torch.int8:
        return stored.view(grid)
    # Packed like the values, but down the rows.
    bits = 32 // scheme.values_per_item
    count, rows, columns = grid
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=stored.device)[:, None]
    unsigned: Tensor = stored.view(count, -1, 1, columns) >> shifts & (2**bits - 1)
    return (unsigned.flatten(1, 2)[:, :rows] - (1 << bits - 1)).to(torch.int8)
