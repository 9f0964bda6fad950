"""Mends Triton's interpreter. Import this after TRITON_INTERPRET is set."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_splat = InterpreterBuilder.create_splat


def _splat_keeping_booleans(builder, result_type, scalar):
    """It broadcasts a comparison of scalars in their own type, and Triton 3.9's then refuses that as a mask."""
    if scalar.data.dtype == np.bool_:
        scalar = TensorHandle(scalar.data, tl.int1)
    return _splat(builder, result_type, scalar)


InterpreterBuilder.create_splat = _splat_keeping_booleans
