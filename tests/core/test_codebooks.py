"""Matrices whose codes come from a codebook, and whose strips hold only the indices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core.checkpoint.gguf.blocks import BLOCK_TYPES, to_matrix
from atom_core.kernels.reference.dequantize import dequantize
from tests.support.kernels.matmuls import IN_CODEBOOKS, matmul, repacked, rounded, token_counts
from tests.support.kernels.tensors import REFERENCE, assert_matches, strided
from tests.support.models.gguf_files import random_blocks
from tests.support.strategies import seeds

KINDS = [kind for kind, block_type in BLOCK_TYPES.items() if block_type.encoding in IN_CODEBOOKS]


def random_matrix(kind, rows, columns):
    """It starts inside a super-block, as a rank's shard may."""
    stored = torch.tensor(random_blocks(kind, rows, 1280, size=columns**-0.5))
    return to_matrix(kind, stored, 1280, REFERENCE.layout).inputs(64, 64 + columns)


@given(kind=st.sampled_from(KINDS), tokens=token_counts, rows=st.integers(1, 70), runs=st.integers(1, 150), seed=seeds)
def test_matmuls_and_rows(rounding, kind, tokens, rows, runs, seed):
    torch.manual_seed(seed)
    matrix = random_matrix(kind, rows, 8 * runs)
    packed = repacked(rounding, matrix).without_rows()
    x = strided(tokens + 1, matrix.columns, dtype=torch.bfloat16)
    together = matmul(rounding, x, [packed], torch.float16)
    assert_matches(together, matmul(REFERENCE, rounded(x), [matrix], torch.float16))
    assert matmul(rounding, x[-1:], [packed], torch.float16).equal(together[-1:])

    table = torch.empty(rows, matrix.columns)
    rounding.embed_quantized(table, packed, torch.arange(rows), 0, rows)
    assert_matches(table, dequantize(matrix))


def test_a_run_that_the_codebook_lacks_is_refused(rounding):
    matrix = random_matrix("IQ2_XXS", 40, 256)
    matrix.weight[33, 100] = 0x77
    with pytest.raises(ValueError, match="codes that its codebook lacks"):
        repacked(rounding, matrix)


@pytest.mark.parametrize("change", [lambda entries: entries[:-1], lambda entries: entries.long(), lambda _: None])
def test_strips_are_not_read_through_another_kind_of_codebook(rounding, change):
    packed = repacked(rounding, random_matrix("IQ2_XS", 40, 256)).without_rows()
    with pytest.raises(ValueError, match="repacked by another build"):
        matmul(rounding, torch.ones(1, 256), [packed._replace(codebook=change(packed.codebook))], torch.float16)
