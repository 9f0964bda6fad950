"""Repacked matrices, and the rounding of activations that they meet."""

import torch
from hypothesis import strategies as st
from torch.nn import functional

from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.matrix import GROUP
from atom_core.kernels.moe import Activation
from tests.support.kernels.tensors import assert_margins_intact, random_matrix, strided

IN_CODEBOOKS = [encoding for encoding in Encoding if encoding_spec(encoding).run]
ENCODINGS = [encoding for encoding in Encoding if encoding not in (Encoding.PLAIN, Encoding.FP8, *IN_CODEBOOKS)]
encodings = st.sampled_from(ENCODINGS)
token_counts = st.integers(0, 7) | st.integers(0, 50)


def whole_groups(rows, columns, encoding, bias=False):
    return random_matrix(rows, columns, encoding, bias, block_widths=(32, 64, 128))


def repacked(kernels, matrix):
    matrix = matrix._replace(packed=torch.full((kernels.layout.packed_size(matrix),), 0xFF, dtype=torch.uint8))
    kernels.layout.repack(matrix)
    return matrix


def rounded(x):
    """Each group goes to the nearest of 255 levels. Their step gives up the last two bits of its mantissa."""
    groups = functional.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / 127)
    steps = (steps.view(torch.int32) & ~3).view(torch.float32)
    levels = (groups.double() * (1 / steps)).round().float()
    return (levels * steps).flatten(1)[:, : x.shape[1]]


def matmul(kernels, x, matrices, dtype):
    out = strided(len(x), sum(len(matrix.weight) for matrix in matrices), dtype=dtype)
    kernels.linear(out, x, matrices)
    assert_margins_intact(out)
    return out


def run_experts(kernels, x, ids, weights, experts):
    out = strided(*x.shape)
    kernels.moe(out, x, ids, weights, kernels.expert_table(experts, torch.arange(len(experts))), Activation())
    assert_margins_intact(out)
    return out
