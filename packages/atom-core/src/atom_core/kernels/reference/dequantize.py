import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.matrix import Encoding, Matrix

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def product(x: Tensor, matrix: Matrix) -> Tensor:
    return functional.linear(x.float(), dequantize(matrix), None if matrix.bias is None else matrix.bias.float())


def dequantize(matrix: Matrix) -> Tensor:
    if matrix.encoding is Encoding.PLAIN:
        return matrix.weight.float()
    assert matrix.scales is not None
    device = matrix.weight.device
    rows = (torch.arange(len(matrix.weight), device=device) + matrix.first_row) // matrix.block_rows
    blocks = rows[:, None], torch.arange(matrix.columns, device=device) // matrix.block_columns
    scales = torch.exp2(matrix.scales.float() - 127) if matrix.scales.dtype == torch.uint8 else matrix.scales.float()
    values = _values(matrix.weight, matrix.encoding)[:, : matrix.columns]
    return (values if matrix.zeros is None else values - matrix.zeros[blocks]) * scales[blocks]


def _values(stored: Tensor, encoding: Encoding) -> Tensor:
    if encoding is Encoding.FP8:
        return stored.view(torch.float8_e4m3fn).float()
    if encoding is Encoding.INT8:
        return stored.view(torch.int8).float()
    if encoding is Encoding.OFFSET_INT8:
        return stored.float() - 128
    nibbles = torch.stack([stored & 15, stored >> 4], dim=-1).flatten(1).long()
    if encoding is Encoding.OFFSET_INT4:
        return nibbles.float() - 8
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=stored.device)
    return torch.cat([magnitudes, -magnitudes])[nibbles]
