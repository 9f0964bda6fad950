"""How far a result lies from its reference, and how far it may. Every self-check measures by this."""

import math

import torch
from torch import Tensor

OP_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""The largest `relative_error` of one op, by the coarsest dtype in it."""
FP8_OP_TOLERANCE = 8e-2
"""Of an op that rounds its inputs to FP8."""
MODEL_TOLERANCE = 1e-3
"""Of any one token, through a whole model in float32."""

_MIN_NORM = 1e-30


def relative_error(
    actual: Tensor,
    expected: Tensor,
    *,
    dim: int | None = None,
    by_largest: bool = False,
    relative_to: Tensor | None = None,
    min_norm: float = _MIN_NORM,
) -> Tensor:
    """The norm of the difference as a share of that of `expected`, or of `relative_to`: over `dim`, or over all.

    The norm is Euclidean, or with `by_largest` the largest magnitude. It is computed in float32, unless `expected` is
    float64. A value that is not finite gives infinity and never NaN, so no comparison lets it pass.
    """
    expected = expected if expected.dtype == torch.float64 else expected.float()
    difference = actual.to(expected.dtype) - expected
    scale = _norm(expected if relative_to is None else relative_to, dim, by_largest)
    error = _norm(difference, dim, by_largest) / scale.clamp(min=min_norm)
    return error.nan_to_num(nan=math.inf, posinf=math.inf)


def error_where_finite(actual: Tensor, expected: Tensor) -> Tensor:
    """As `relative_error`, for inputs that hold NaN on purpose. It must reach the same places in both results."""
    actual = actual.float()
    expected = expected.float()
    is_finite = expected.isfinite()
    error = relative_error(actual.where(is_finite, 0), expected.where(is_finite, 0))
    return error.where((is_finite == actual.isfinite()).all(), math.inf)


def _norm(values: Tensor, dim: int | None, by_largest: bool) -> Tensor:
    return values.abs().amax(() if dim is None else dim) if by_largest else values.square().sum(dim).sqrt()
