"""What joins the two halves of a gated MLP, for the dense kernel and the experts'."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from atom_core.kernels.moe import Activation
from atom_core.kernels.triton.common import at_least, at_most


class ActivationArguments(NamedTuple):
    """An Activation, as a kernel's argument."""

    alpha: float
    limit: float
    up_offset: float
    cubic: float


@functools.cache
def arguments_of(activation: Activation) -> ActivationArguments:
    """All as floats, since Triton would compile another kernel for an int."""
    return ActivationArguments(*(float(getattr(activation, name)) for name in ActivationArguments._fields))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, activation: ActivationArguments) -> tl.tensor:
    """`Activation`, in float32."""
    gate = at_most(gate, activation.limit)
    up = at_least(at_most(up, activation.limit), -activation.limit)
    slope = activation.alpha + activation.cubic * gate * gate
    return gate * tl.sigmoid(slope * gate) * (up + activation.up_offset)
