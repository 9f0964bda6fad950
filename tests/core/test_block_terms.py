"""Matrices with more than scales and zeros: mins, super-blocks, half groups and an order. Exact and rounded."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Expert
from atom_core.kernels.reference.dequantize import dequantize
from tests.support.kernels.matmuls import encodings, matmul, repacked, rounded, run_experts, token_counts, whole_groups
from tests.support.kernels.tensors import (
    REFERENCE,
    assert_matches,
    in_any_order,
    random_matrix,
    strided,
    with_more_terms,
)
from tests.support.strategies import dtypes, seeds

sizes = st.integers(1, 150)
widths = st.integers(1, 700)


HALVED = (Encoding.FP4, Encoding.OFFSET_INT6, Encoding.OFFSET_INT3, Encoding.UINT2)


def in_half_groups(rows, columns, encoding):
    return with_more_terms(random_matrix(rows, columns, encoding, block_widths=(16, 48)))


@given(tokens=token_counts, inputs=widths, outputs=sizes, encoding=encodings, dtype=dtypes, seed=seeds)
def test_exact_matmuls(cpu, tokens, inputs, outputs, encoding, dtype, seed):
    torch.manual_seed(seed)
    x = strided(tokens, inputs, dtype=dtype)
    matrices = [with_more_terms(random_matrix(outputs, inputs + padding, encoding)) for padding in (0, 0, 37)]
    matrices[1:] = [in_any_order(matrix, inputs) for matrix in matrices[1:]]
    assert_matches(matmul(cpu, x, matrices, dtype), matmul(REFERENCE, x, matrices, dtype))


@given(tokens=token_counts, inputs=widths, outputs=sizes, encoding=encodings, seed=seeds)
@example(20, 4100, 70, Encoding.UINT4, 0)
def test_rounded_matmuls(rounding, tokens, inputs, outputs, encoding, seed):
    torch.manual_seed(seed)
    x = strided(tokens, inputs, dtype=torch.bfloat16)
    matrices = [with_more_terms(whole_groups(outputs, inputs, encoding))]
    matrices += [in_half_groups(outputs, inputs, halved) for halved in HALVED]
    packed = [repacked(rounding, matrix).without_rows() for matrix in matrices]
    assert_matches(matmul(rounding, x, packed, torch.float16), matmul(REFERENCE, rounded(x), matrices, torch.float16))


@given(tokens=token_counts, inputs=widths, padding=st.integers(0, 70), encoding=encodings, seed=seeds)
def test_inputs_are_rounded_in_the_order_of_the_columns(rounding, tokens, inputs, padding, encoding, seed):
    torch.manual_seed(seed)
    x = strided(tokens, inputs, dtype=torch.bfloat16)
    plain = whole_groups(20, inputs + padding, encoding)
    matrix = in_any_order(plain, inputs)
    expected = matmul(REFERENCE, rounded(x[:, matrix.order] * (matrix.order >= 0)), [plain], torch.float16)
    assert_matches(matmul(rounding, x, [repacked(rounding, matrix).without_rows()], torch.float16), expected)


@given(tokens=token_counts, hidden=sizes, width=sizes, encoding=encodings, seed=seeds)
def test_experts_with_orders_of_their_own(cpu, tokens, hidden, width, encoding, seed):
    torch.manual_seed(seed)

    def matrix(rows, inputs):
        if torch.rand(()) < 0.3:
            return random_matrix(rows, inputs, encoding)
        return in_any_order(random_matrix(rows, inputs + 9, encoding), inputs)

    experts = [Expert(matrix(width, hidden), matrix(width, hidden), matrix(hidden, width)) for _ in range(3)]
    arguments = strided(tokens, hidden, scale=0.5), torch.randint(3, (tokens, 2)).int(), torch.rand(tokens, 2), experts
    assert_matches(run_experts(cpu, *arguments), run_experts(REFERENCE, *arguments))


@given(width=widths, encoding=encodings, first_id=st.integers(0, 10), seed=seeds)
def test_embeddings_from_rows_and_from_strips(rounding, width, encoding, first_id, seed):
    torch.manual_seed(seed)
    ids = torch.randint(50, (9,))
    actual, expected = (strided(9, width) for _ in range(2))
    for table in (with_more_terms(whole_groups(37, width, encoding)), in_half_groups(37, width, Encoding.OFFSET_INT6)):
        REFERENCE.embed_quantized(expected, table, ids, first_id, 50)
        for form in (table, repacked(rounding, table).without_rows()):
            rounding.embed_quantized(actual.fill_(9), form, ids, first_id, 50)
            assert_matches(actual, expected)


@given(columns=widths, encoding=encodings, data=st.data(), seed=seeds)
def test_any_cut_keeps_the_weights(columns, encoding, data, seed):
    torch.manual_seed(seed)
    matrix = with_more_terms(random_matrix(7, columns, encoding))
    start = 16 * data.draw(st.integers(0, (columns - 1) // 16))
    stop = data.draw(st.integers(start + 1, columns))
    assert dequantize(matrix.rows(1, 7, 2).inputs(start, stop)).equal(dequantize(matrix)[1:7:2, start:stop])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"order": torch.arange(1, 65, dtype=torch.int32)}, "input 64 of 64"),
        ({"order": torch.arange(64)}, "int32"),
        ({"mins": torch.ones(4, 1)}, "mins"),
        ({"mins": torch.ones(4, 2).half()}, "dtype of the scales"),
        ({"super_scales": torch.ones(4, 2), "super_columns": 48}, "whole blocks"),
        ({"super_scales": torch.ones(3, 1), "super_columns": 64}, "super_scales"),
        ({"super_scales": torch.ones(4, 1), "super_columns": 64, "mins": torch.ones(4, 2)}, "super-blocks"),
    ],
)
def test_terms_that_do_not_fit_are_refused(cpu, fields, message):
    codes = torch.zeros(4, 64, dtype=torch.uint8)
    matrix = Matrix(codes, scales=torch.ones(4, 2), encoding=Encoding.INT8, columns=64, block_columns=32, **fields)
    with pytest.raises(ValueError, match=message):
        matmul(cpu, torch.ones(1, 64), [matrix], torch.float32)
