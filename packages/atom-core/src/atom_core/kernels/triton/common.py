"""The sizes and the arithmetic that all the kernels share."""

import triton
import triton.language as tl

from atom_core.kernels import interface

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
UNRANKED = tl.constexpr(interface.UNRANKED)
NEG_INF = tl.constexpr(float("-inf"))
MIN_DOT_SIZE = 16
"""The shortest side that a factor of `dot` may have."""


def next_power_of_2(size: int, minimum: int = 1) -> int:
    """Each side of a tile is a power of two."""
    return max(minimum, 1 << max(size - 1, 0).bit_length())


def cdiv(size: int, block_size: int) -> int:
    """How many blocks cover `size`."""
    return -(-size // block_size)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 x, rounded to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates where a device rounds.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, float("nan"))
    return x.to(dtype)


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Float32 values, and 0 where masked."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store_float(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 x, rounded to the pointers' dtype."""
    tl.store(pointers, round_to(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """acc + a @ b, with both factors rounded to `dtype`."""
    if a.dtype != dtype:
        a = round_to(a.to(tl.float32), dtype)
    if b.dtype != dtype:
        b = round_to(b.to(tl.float32), dtype)
    if INTERPRETED:  # which cannot compute in bfloat16
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    """Neither a NaN nor an infinity."""
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def nan_unless_finite(scores: tl.tensor) -> tl.tensor:
    """Turn each infinity into NaN. A softmax or a ReLU would turn minus infinity into a plausible 0."""
    return scores * 0.0 + scores


@triton.jit
def at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A minimum that keeps a NaN, where Triton's own minimum and clamp would give the limit."""
    return tl.where(x > limit, limit, x)


@triton.jit
def at_least(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A maximum that keeps a NaN."""
    return tl.where(x < limit, limit, x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x))"""
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round a tiny term away, and a router takes the root of this.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, series, tl.log(1 + small))
