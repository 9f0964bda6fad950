"""Rounds a checkpoint's tensors, with what calibration has found or else without data."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.errors import CheckpointError
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import GROUP
from atom_core.quantization.rounded import Recipe


class Rounded(NamedTuple):
    """As `Kernels.quantize` writes them, for a matrix or a stack."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, shape: torch.Size, encoding: Encoding, scale_dtype: torch.dtype) -> "Rounded":
        *rows, columns = shape
        codes = torch.empty(*rows, columns * encoding_spec(encoding).bits // 8, dtype=torch.uint8)
        return cls(codes, torch.empty(*rows, columns // GROUP, dtype=scale_dtype))

    def matrices(self, recipe: Recipe) -> Iterator["Rounded"]:
        return map(Rounded, recipe.matrices(self.codes), recipe.matrices(self.scales))


def fingerprint(weight: Tensor) -> bytes:
    """Recognizes a stored matrix in what a kernel is given, whatever its name, and only if its columns are in order."""
    digest = hashlib.sha256(repr((weight.shape, weight.dtype)).encode())
    digest.update(weight.detach().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


class Rounder:
    """Takes only whole groups."""

    def __init__(self, kernels: Kernels, four_bits: Encoding, scale_dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.scale_dtype = scale_dtype
        self.calibrated: dict[bytes, Rounded] = {}
        """By fingerprint."""
        self.num_matrices = 0
        self.num_calibrated = 0
        self._four_bits = four_bits

    def encoding_for(self, bits: int) -> Encoding:
        return self._four_bits if bits == 4 else Encoding.OFFSET_INT8

    def round(self, name: str, stored: Tensor, recipe: Recipe) -> Rounded:
        """The result has its outputs first."""
        weights = recipe.outputs_first(stored)
        encoding = self.encoding_for(recipe.bits)
        rounded = Rounded.empty(weights.shape, encoding, self.scale_dtype)
        for weight, out in zip(recipe.matrices(weights), rounded.matrices(recipe), strict=True):
            found = self.calibrated.get(fingerprint(weight)) if self.calibrated else None
            self.num_matrices += 1
            if found:
                self.num_calibrated += 1
                out.codes.copy_(found.codes)
                out.scales.copy_(found.scales)
            else:
                self.kernels.quantize(out.codes, out.scales, weight.contiguous(), encoding)
        if not rounded.scales.isfinite().all():
            raise CheckpointError(f"ATOM cannot quantize {name}: it has weights that are too large or not finite.")
        return rounded
