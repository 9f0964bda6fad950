"""What the bytes of a Matrix mean, in each encoding."""

from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.encodings import Encoding, EncodingSpec, encoding_spec
from atom_core.kernels.matrix import E8M0_BIAS, Matrix

_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """x [num_tokens, in_features] times the matrix, plus its bias, in float32."""
    bias = None if matrix.bias is None else matrix.bias.float()
    return functional.linear(x.float(), dequantize(matrix), bias)


def dequantize(matrix: Matrix) -> Tensor:
    """The weights, as float32 [out_features, in_features]."""
    values = _decode(matrix.weight, encoding_spec(matrix.encoding))
    if matrix.encoding is Encoding.PLAIN:
        return values
    assert matrix.scales is not None
    device = matrix.weight.device
    columns = torch.arange(matrix.columns if matrix.order is None else len(matrix.order), device=device)
    scale_rows = (torch.arange(len(matrix.weight), device=device)[:, None] + matrix.first_row) // matrix.block_rows

    def per_weight(terms: Tensor, supers: Tensor | None = None) -> Tensor:
        spread = float_scales(terms)[scale_rows, columns // matrix.block_columns]
        return spread if supers is None else spread * supers.float()[scale_rows, columns // matrix.super_columns]

    values = values[:, : len(columns)]
    if matrix.zeros is not None:
        values = values - per_weight(matrix.zeros)
    weights = values * per_weight(matrix.scales, matrix.super_scales)
    if matrix.mins is not None:
        weights -= per_weight(matrix.mins, matrix.super_mins)
    if matrix.order is None:
        return weights
    is_used = matrix.order >= 0
    return weights.new_zeros(len(weights), matrix.columns).index_add_(1, matrix.order[is_used], weights[:, is_used])


def float_scales(scales: Tensor) -> Tensor:
    """A matrix's scales in float32, whether they are stored as numbers or as E8M0 bytes."""
    return torch.exp2(scales.float() - E8M0_BIAS) if scales.dtype == torch.uint8 else scales.float()


def _decode(stored: Tensor, spec: EncodingSpec) -> Tensor:
    """The value of each code in float32, before any zero or scale."""
    match spec.number_format:
        case "plain":
            return stored.float()
        case "signed":
            if spec.bits != 8:
                raise ValueError(f"The reference cannot read signed codes of {spec.bits} bits.")
            return stored.view(torch.int8).float()
        case "unsigned":
            return (_unpack(stored, spec) & (1 << spec.bits) - 1).float() - spec.offset
        case "e4m3":
            return _unpack(stored, spec).view(torch.float8_e4m3fn).float()
        case "e2m1":
            magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=stored.device)
            return torch.cat([magnitudes, -magnitudes])[_unpack(stored, spec).long()]
        case "nonlinear":
            return torch.tensor(spec.levels, device=stored.device).float()[_unpack(stored, spec).long()]
        case _:
            assert_never(spec.number_format)


def _unpack(stored: Tensor, spec: EncodingSpec) -> Tensor:
    """One code to a byte."""
    match spec.stored_bits:
        case 8:
            return stored
        case 4:
            return torch.stack([stored & 15, stored >> 4], dim=-1).flatten(1)
        case _:
            raise ValueError(f"The reference cannot unpack codes of {spec.bits} bits.")
