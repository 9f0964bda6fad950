"""A library's all-reduce that also adds the residual and normalizes, behind a check on first use."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from atom_core.comparison import OP_TOLERANCES, relative_error

logger = logging.getLogger(__name__)

_PROBED_TOKENS = 4
_TOLERANCE = OP_TOLERANCES[torch.bfloat16]  # in float16 too, since each rank's term is rounded


class SumAndNorm(Protocol):
    """Sums x over the ranks, and goes on as `Kernels.rms_norm`. False means that it did nothing, on any rank."""

    def __call__(self, out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> bool: ...


class CheckedSumAndNorm:
    """A `SumAndNorm` that declines everything unless it has agreed with the separate steps on every rank."""

    def __init__(self, fused: SumAndNorm, all_reduce: Callable[[Tensor], None], rank: int) -> None:
        self._fused = fused
        self._all_reduce = all_reduce
        self._rank = rank
        self._is_right: bool | None = None

    def __call__(self, out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> bool:
        if x.itemsize != 2 or weight.dtype != x.dtype:
            return False
        if self._is_right is None:
            self._is_right = self._check(weight, epsilon)
        return self._is_right and self._fused(out, x, weight, epsilon, residual)

    def _check(self, weight: Tensor, epsilon: float) -> bool:
        def noise(seed: int) -> Tensor:
            return torch.randn(_PROBED_TOKENS, len(weight), generator=torch.Generator().manual_seed(seed)).to(weight)

        x = noise(self._rank + 1)
        residual = noise(0)
        total = x.clone()
        self._all_reduce(total)
        total += residual
        out = torch.empty_like(x)
        if not self._fused(out, x, weight, epsilon, residual):
            return False
        pairs = ((residual, total), (out, rms_norm(total, weight.shape, weight, epsilon)))
        agrees = all(relative_error(actual, expected) <= _TOLERANCE for actual, expected in pairs)
        num_wrong = torch.full_like(x, not agrees)
        self._all_reduce(num_wrong)
        if is_wrong := bool(num_wrong.any()):
            logger.warning("ATOM is not using the all-reduce that is fused with the norm, which gave wrong results.")
        return not is_wrong
