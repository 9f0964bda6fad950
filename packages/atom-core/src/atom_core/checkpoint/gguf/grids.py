"""The codebooks of GGML's IQ types, which it calls grids, as the gguf package has them."""

import functools
from typing import Any

import gguf.quants
import numpy as np
import torch
from torch import Tensor

from atom_core.kernels.encodings import Encoding, encoding_spec

_SIGN = 8
_TERNARY_STEP = 8


@functools.cache
def _codes(kind: str, encoding: Encoding) -> Tensor:
    """uint8 [entries, run]. A grid without signs comes twice: with its values shifted up, and then down."""
    source: Any = getattr(gguf.quants, kind)
    source.init_grid()
    values = np.reshape(source.grid, source.grid_shape)
    spec = encoding_spec(encoding)
    if not spec.has_signs:
        values = np.concatenate([_TERNARY_STEP * values + shift for shift in (1, -1)])
    return torch.from_numpy(np.vectorize(spec.levels.index)(values).astype(np.uint8))


def _in_rows(codes: Tensor) -> Tensor:
    """Each run as one integer, whose bytes are as in a row of a Matrix."""
    paired = codes[:, 0::2] | codes[:, 1::2] << 4
    return paired.view(torch.int32 if paired.shape[1] == 4 else torch.int16).flatten()


@functools.cache
def runs(kind: str, encoding: Encoding) -> Tensor:
    """The codes of each index."""
    return _in_rows(_codes(kind, encoding))


@functools.cache
def codebook(kind: str, encoding: Encoding) -> Tensor:
    """The same, as `Matrix.codebook` has them."""
    first, *second = _codes(kind, encoding).split(4, dim=1)
    entries: Tensor = first | second[0] << 4 if second else first
    return entries.contiguous().view(torch.int32).flatten()


@functools.cache
def signs(bits: int) -> Tensor:
    """The sign bits of eight codes, for each field of 7 or 8 bits. Seven leave out one that makes their count even."""
    fields = torch.arange(1 << bits, device="cpu")
    is_negative = fields[:, None] >> torch.arange(8, device="cpu") & 1
    if bits == 7:
        is_negative[:, 7] = is_negative.sum(dim=1) % 2
    return _in_rows((is_negative * _SIGN).byte())
