"""What all the kernels share. A view is a tuple of a pointer and its strides, without the innermost."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels import interface

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
UNRANKED = tl.constexpr(interface.UNRANKED)


def view(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"The innermost stride of a {list(tensor.shape)} tensor is {tensor.stride(-1)}, not 1.")
    return tensor, *tensor.stride()[:-1]


def padded(size: int, least: int = 1) -> int:
    """A tile's side is a power of two, and at least 16 in a product."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def blocks(size: int, each: int) -> int:
    return -(-size // each)


@triton.jit
def at(rows: tl.tuple, i: tl.tensor) -> Any:
    return rows[0] + i.to(tl.int64) * rows[1]


@triton.jit
def at2(rows: tl.tuple, i: tl.tensor, j: tl.tensor) -> Any:
    return rows[0] + i.to(tl.int64) * rows[1] + j.to(tl.int64) * rows[2]


@triton.jit
def cached_row(cache: tl.tuple, table: tl.tensor, row: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr) -> Any:
    """A request's rows in [pages, PAGE, heads, width], by its row of the page table."""
    return at2(cache, tl.load(table + row // PAGE, mask, other=0), row % PAGE)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> Any:
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates where a device rounds.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, float("nan"))
    return x.to(dtype)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> Any:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, dtype: tl.constexpr) -> Any:
    """total + a @ b, with both factors rounded to `dtype`."""
    if a.dtype != dtype:
        a = narrow(a.to(tl.float32), dtype)
    if b.dtype != dtype:
        b = narrow(b.to(tl.float32), dtype)
    if INTERPRETED:  # which cannot compute in bfloat16
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def is_finite(x: tl.tensor) -> Any:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def nan_unless_finite(scores: tl.tensor) -> Any:
    """A softmax or a rectifier would turn minus infinity into a plausible 0."""
    return scores * 0.0 + scores


@triton.jit
def at_most(x: tl.tensor, limit: tl.tensor) -> Any:
    """Keeps a NaN, where Triton's own minimum and clamp would give the limit."""
    return tl.where(x > limit, limit, x)


@triton.jit
def at_least(x: tl.tensor, limit: tl.tensor) -> Any:
    return tl.where(x < limit, limit, x)


@triton.jit
def softplus(x: tl.tensor) -> Any:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round a tiny term away, and a router takes the root of this.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
