"""Awkward inputs for kernels, and the comparison with their references."""

import torch

from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.reference.dequantize import float_scales

REFERENCE = ReferenceKernels()
QUANTIZED = [encoding for encoding in Encoding if encoding is not Encoding.PLAIN]
QUANTIZED_ON_GPUS = [encoding for encoding in QUANTIZED if encoding_spec(encoding).on_gpus]


def strided(*shape, dtype=torch.float32, scale=1.0):
    """Random rows with NaN before and after each, so that a read past a row spoils the result."""
    wider = torch.full((*shape[:-1], shape[-1] + 3), torch.nan, dtype=dtype)
    return wider[..., 1:-2].copy_(torch.randn(shape) * scale)


def _one_of(*choices):
    return choices[int(torch.randint(len(choices), ()))]


def random_matrix(rows, columns, stored, bias=False, block_widths=(16, 32, 48, 128)):
    """Its outputs have a size of about 1. A quantized one starts inside a block of scales, and ends inside others."""
    biases = strided(rows, dtype=_one_of(*FLOAT_DTYPES)) if bias else None
    if not isinstance(stored, Encoding):
        return Matrix(strided(rows, columns, dtype=stored, scale=columns**-0.5), biases)

    spec = encoding_spec(stored)
    four_bits = spec.stored_bits == 4
    codes = torch.randint(256, (rows + 2, (-(-columns // 2) if four_bits else columns) + 3), dtype=torch.uint8)[:, 1:-2]
    if stored is Encoding.FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    block = _one_of(1, 5, 128), _one_of(*block_widths, columns)
    grid = -(-(rows + 2) // block[0]), -(-columns // block[1])
    scales = (torch.rand(grid) + 0.5) * columns**-0.5 / (6 if four_bits and not spec.levels else 100)
    scales = (scales.log2() + 127).to(torch.uint8) if stored is Encoding.FP4 else scales.to(_one_of(*FLOAT_DTYPES))
    is_integer = spec.number_format in ("signed", "unsigned")
    zeros = torch.randint(-8, 8, grid, dtype=torch.int8) if is_integer and _one_of(True, False) else None
    return Matrix(codes, None, scales, zeros, stored, columns, *block).rows(2, rows + 2)._replace(bias=biases)


def with_more_terms(matrix):
    """A quantized matrix with some of these: mins, and scales in two levels."""
    if matrix.scales.dtype == torch.uint8:
        matrix = matrix._replace(scales=float_scales(matrix.scales).bfloat16())
    if _one_of(True, False):
        matrix = matrix._replace(mins=matrix.scales * torch.randn(matrix.scales.shape).to(matrix.scales.dtype))
    if _one_of(True, False):
        width = _one_of(2 * matrix.block_columns, 8 * matrix.block_columns, matrix.columns)
        size = matrix.scales.float().max() / 128
        supers = ((torch.rand(2, len(matrix.scales), -(-matrix.columns // width)) + 0.5) * size).to(matrix.scales.dtype)
        scales, mins = torch.randint(-128, 128, (2, *matrix.scales.shape), dtype=torch.int8)
        matrix = matrix._replace(scales=scales, super_scales=supers[0], super_columns=width)
        if matrix.mins is not None:
            matrix = matrix._replace(mins=mins, super_mins=supers[1])
    return matrix


def in_any_order(matrix, inputs):
    """Its columns take this many inputs, and the rest are padding."""
    order = torch.randperm(matrix.columns, dtype=torch.int32)
    return matrix._replace(columns=inputs, order=order.masked_fill(order >= inputs, -1))


def assert_margins_intact(view):
    assert view._base[..., 0].isnan().all()
    assert view._base[..., -2:].isnan().all()


def assert_matches(actual, expected):
    """Both compute in float32 and round once, so they differ by summation order and one unit in the last place."""
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(
        actual.float(), expected.float(), atol=2e-5, rtol=max(1e-5, torch.finfo(actual.dtype).eps)
    )


def with_rounding(exact):
    """The same build of the CPU kernels, set to round activations."""
    kernels = CpuKernels(torch.device("cpu"), exact.isa, exact.threads, rounds_activations=True, library=exact._library)
    kernels.max_running = exact.max_running
    return kernels


def assert_like_reference(cpu, seed, run):
    """`run(kernels)` draws its inputs and returns its outputs. It runs on a CPU build, and on the reference."""
    results = []
    for kernels in (cpu, REFERENCE):
        torch.manual_seed(seed)
        results.append(run(kernels))
    for actual, expected in zip(*results, strict=True):
        assert actual.isfinite().all()
        assert_matches(actual, expected)
