"""Awkward inputs for kernels, and the comparison with their references."""

import torch
from hypothesis import strategies as st

from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels()
dtypes = st.sampled_from(FLOAT_DTYPES)
seeds = st.integers(0, 2**31)


def strided(*shape, dtype=torch.float32, scale=1.0):
    """Random rows with NaN before and after each, so that a read past a row spoils the result."""
    wider = torch.full((*shape[:-1], shape[-1] + 3), torch.nan, dtype=dtype)
    return wider[..., 1:-2].copy_(torch.randn(shape) * scale)


def assert_margins_intact(view):
    assert view._base[..., 0].isnan().all()
    assert view._base[..., -2:].isnan().all()


def assert_matches(actual, expected):
    """Both compute in float32 and round once, so they differ by summation order and one unit in the last place."""
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(
        actual.float(), expected.float(), atol=2e-5, rtol=max(1e-5, torch.finfo(actual.dtype).eps)
    )
