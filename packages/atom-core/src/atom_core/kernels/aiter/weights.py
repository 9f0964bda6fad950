"""Weights in the form that AITER takes, made once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atom_core.kernels.matrix import Encoding, Matrix
from atom_core.kernels.moe import Expert, ExpertTable

BLOCK = 128


def is_block_fp8(matrix: Matrix) -> bool:
    sides = matrix.block_rows, matrix.block_columns, matrix.first_row, matrix.columns % BLOCK, len(matrix.weight) % 16
    return matrix.encoding is Encoding.FP8 and sides == (BLOCK, BLOCK, 0, 0, 0) and matrix.bias is None


def native_fp8(aiter: Any, matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Values and float32 scales. The bytes still mean the same to every other back end."""
    assert matrix.scales is not None
    scales = (matrix.scales.float() - 127).exp2() if matrix.scales.dtype == torch.uint8 else matrix.scales.float()
    if aiter.dtypes.fp8 == torch.float8_e4m3fnuz:
        # There the same bits are worth half, and those of a negative zero are NaN.
        matrix.weight.masked_fill_(matrix.weight == 0x80, 0)
        # The bits of the checkpoint's NaN are a number there, so the scales carry it.
        scales = (scales * 2).masked_fill((matrix.weight & 0x7F == 0x7F).any(), torch.nan)
    return matrix.weight.contiguous().view(aiter.dtypes.fp8), scales.contiguous()


class AiterExperts(ExpertTable):
    """Two shuffled stacks, which replace the separate matrices."""

    def __init__(self, aiter: Any, experts: Sequence[Expert], expert_map: Tensor) -> None:
        quantized = experts[0].down.encoding is Encoding.FP8

        def stack(matrices: list[Matrix]) -> tuple[Tensor, Tensor | None]:
            scales = None
            if quantized:
                scales = torch.cat([native_fp8(aiter, matrix)[1] for matrix in matrices]).unflatten(
                    0, (len(experts), -1)
                )
            values = torch.cat([matrix.weight for matrix in matrices]).unflatten(0, (len(experts), -1))
            values = values.view(aiter.dtypes.fp8) if quantized else values
            return aiter.ops.shuffle.shuffle_weight(values, layout=(16, 16)), scales

        self.gate_up, self.gate_up_scales = stack([part for expert in experts for part in expert[:2]])
        self.down, self.down_scales = stack([expert.down for expert in experts])
        self.quantization = aiter.QuantType.per_1x128 if quantized else aiter.QuantType.No
        # Ones and zeros. AITER would read a map's -1 as an address.
        self.mask = (expert_map >= 0).int()
