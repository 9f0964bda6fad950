"""E4M3 and E2M1 by integer arithmetic, which every target has.

A small float's fields move to their places in a float16. A power of two then makes up for float16's exponent bias of
15, where E4M3 has 7 and E2M1 has 1.
"""

import triton
import triton.language as tl
from torch import Tensor, uint8

from atom_core.kernels.triton.common import is_finite, store_float
from atom_core.runtime.cache import FP8


def as_codes(cache: Tensor) -> Tensor:
    """An FP8 cache as bytes, which is how kernels take it. Any other stays as it is."""
    return cache.view(uint8) if cache.dtype == FP8 else cache


@triton.jit
def as_e4m3(codes: tl.tensor) -> tl.tensor:
    """In the device's own type, for a target that `has_fp8`."""
    return codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def widened(cached: tl.tensor, dtype: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Bytes of FP8 become `dtype`, which holds each of them exactly. Anything else stays as it is."""
    if cached.dtype == tl.uint8:
        cached = (as_e4m3(cached) if NATIVE_FP8 else decode_e4m3(cached.to(tl.int32))).to(dtype)
    return cached


@triton.jit
def _from_float16_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """From int32 codes to float32."""
    magnitude = codes & 127
    nan_bit = (magnitude + 1) & 128  # only NaN's code carries, and so fills float16's wider exponent
    return _from_float16_bits((codes & 128) << 8 | (nan_bit | magnitude) << 7) * 256.0


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """From int32 codes to float32."""
    return _from_float16_bits((codes & 8) << 12 | (codes & 7) << 9) * 16384.0


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """From float32 to bytes: the nearest value up to 448, or NaN for what is not finite."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    # Floats near 2 ** 14 are 2 ** -9 apart, as the subnormals are, so the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
    return tl.where(is_finite(x), tl.where(magnitude < 0.015625, subnormal, normal) | sign, 127).to(tl.uint8)


@triton.jit
def store_cached(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 x in a cache that `as_codes` has given."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, encode_e4m3(x), mask)
    else:
        store_float(pointers, x, mask)
