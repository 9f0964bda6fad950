"""A build whose hardware the tests seldom or never see proves its matmuls against the portable ones before use."""

import functools
import itertools

import torch
from torch import Tensor

from atom_core.comparison import relative_error
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.matrix import GROUP, Matrix

UNPROVEN_ISAS = ("amx", "i8mm", "dotprod")

_CPU = torch.device("cpu")
# Ragged, and large enough for several tiles, blocks and chunks.
_ROWS = 90
_COLUMNS = 19 * GROUP
_TOKEN_COUNTS = (1, 5, 9, 50)
_TOLERANCE = 1e-5  # nothing is rounded, so only the order of the sums differs
# FP8 is decoded to floats in every build, and signed bytes are repacked just as unsigned ones are.
_ENCODINGS = [encoding for encoding in Encoding if encoding_spec(encoding).number_format not in ("e4m3", "signed")]


@functools.cache
def fault_of_build(isa: str) -> str | None:
    """What an unproven build gets wrong, if anything."""
    if isa not in UNPROVEN_ISAS:
        return None
    return first_fault(CpuKernels(_CPU, isa, threads=1, rounds_activations=True))


def first_fault(kernels: CpuKernels) -> str | None:
    """The first matmul on which these kernels differ from the portable ones."""
    portable = CpuKernels(_CPU, "portable", threads=1)
    generator = torch.Generator(_CPU).manual_seed(0)
    for encoding, num_tokens in itertools.product(_ENCODINGS, _TOKEN_COUNTS):
        x = _activations(num_tokens, generator)
        matrix = _matrix(encoding, generator)
        expected = _matmul(portable, x, matrix)
        if relative_error(_matmul(kernels, x, matrix), expected, by_largest=True) > _TOLERANCE:
            return f"its matmul of {num_tokens} tokens with {encoding.name} weights is wrong"
    return None


def _activations(num_tokens: int, generator: torch.Generator) -> Tensor:
    """Rounding them to 8 bits changes nothing."""
    x = torch.randint(-127, 128, (num_tokens, _COLUMNS), generator=generator, device=_CPU)
    x[:, ::GROUP] = 127
    return x.bfloat16()


def _matrix(encoding: Encoding, generator: torch.Generator) -> Matrix:
    if encoding is Encoding.PLAIN:
        return Matrix(torch.randn(_ROWS, _COLUMNS, generator=generator, device=_CPU, dtype=torch.bfloat16))
    shape = (_ROWS, _COLUMNS // encoding.values_per_byte)
    codes = torch.randint(256, shape, generator=generator, device=_CPU, dtype=torch.uint8)
    scales = torch.rand(_ROWS, _COLUMNS // GROUP, generator=generator, device=_CPU, dtype=torch.float16)
    matrix = Matrix(codes, scales=scales, encoding=encoding, columns=_COLUMNS, block_columns=GROUP)
    return _with_codebook(matrix) if encoding_spec(encoding).run else matrix


def _with_codebook(matrix: Matrix) -> Matrix:
    """Every code becomes 0 or 1, so that a small codebook can list every run."""
    entries = torch.arange(256, dtype=torch.int32, device=_CPU)
    codebook = torch.zeros_like(entries)
    for code in range(encoding_spec(matrix.encoding).run):
        codebook |= (entries >> code & 1) << code % 4 * 8 + code // 4 * 4
    return matrix._replace(weight=matrix.weight & 0x11, codebook=codebook)


def _matmul(kernels: CpuKernels, x: Tensor, matrix: Matrix) -> Tensor:
    if size := kernels.layout.packed_size(matrix):
        matrix = matrix._replace(packed=x.new_empty(size, dtype=torch.uint8))
        kernels.layout.repack(matrix)
    out = x.new_empty(len(x), _ROWS, dtype=torch.float32)
    kernels.linear(out, x, [matrix])
    return out
