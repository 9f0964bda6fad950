"""Weights in the form that AITER takes, made once."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, assert_never

import torch
from torch import Tensor
from torch.nn.functional import pad

from atom_core.kernels.encodings import encoding_spec
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Expert, ExpertTable
from atom_core.kernels.reference.dequantize import float_scales


class WeightForm(Enum):
    """The kinds of weight that AITER multiplies by."""

    PLAIN = auto()
    BLOCK_FP8 = auto()


def weight_form(matrix: Matrix) -> WeightForm | None:
    """How AITER takes the matrix, or None if it leaves it to Triton."""
    number_format = encoding_spec(matrix.encoding).number_format
    match number_format:
        case "plain":
            return WeightForm.PLAIN
        case "e4m3":
            return WeightForm.BLOCK_FP8 if matrix.is_block_fp8 and len(matrix.weight) % 16 == 0 else None
        case "signed" | "unsigned" | "e2m1" | "nonlinear":
            return None
        case _:
            assert_never(number_format)


class Fp8Weight(NamedTuple):
    """A matrix in the device's own FP8."""

    values: Tensor
    scales: Tensor
    """float32"""


def native_fp8(aiter: Any, matrix: Matrix) -> Fp8Weight:
    """The matrix for AITER's FP8 matmuls. Its bytes may change, but still mean the same to every other back end."""
    assert matrix.scales is not None
    scales = float_scales(matrix.scales)
    if aiter.dtypes.fp8 == torch.float8_e4m3fnuz:
        # There the same bits are worth half, and those of a negative zero are NaN.
        matrix.weight.masked_fill_(matrix.weight == 0x80, 0)
        # The bits of the checkpoint's NaN are a number there, so the scales carry it.
        has_nan = (matrix.weight & 0x7F == 0x7F).any()
        scales = (scales * 2).masked_fill(has_nan, torch.nan)
    return Fp8Weight(matrix.weight.contiguous().view(aiter.dtypes.fp8), scales.contiguous())


class AiterExperts(ExpertTable):
    """Two shuffled stacks, [num_local_experts, out_features, in_features], which replace the separate matrices."""

    def __init__(self, aiter: Any, experts: Sequence[Expert], expert_map: Tensor) -> None:
        is_fp8 = weight_form(experts[0].down) is WeightForm.BLOCK_FP8

        def by_expert(tensors: list[Tensor]) -> Tensor:
            stacked: Tensor = torch.cat(tensors).unflatten(0, (len(experts), -1))
            return stacked

        def stack(matrices: list[Matrix]) -> tuple[Tensor, Tensor | None]:
            # Scales come first, since `native_fp8` may change the weights' bytes.
            scales = by_expert([native_fp8(aiter, matrix).scales for matrix in matrices]) if is_fp8 else None
            values = by_expert([matrix.weight for matrix in matrices])
            if is_fp8:
                values = values.view(aiter.dtypes.fp8)
            return aiter.ops.shuffle.shuffle_weight(values, layout=(16, 16)), scales

        self.gate_up, self.gate_up_scales = stack([matrix for expert in experts for matrix in (expert.gate, expert.up)])
        self.down, self.down_scales = stack([expert.down for expert in experts])
        self.quantization = aiter.QuantType.per_1x128 if is_fp8 else aiter.QuantType.No
        is_local = expert_map >= 0
        self.mask = None if is_local.all() else pad(is_local.int(), (0, 1))
        """Ones and zeros, and a last zero for the choice that AITER expects after each token's own."""
