"""The matmuls that round their activations: to 8 bits for repacked matrices, and to bfloat16 inside an expert."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from atom_core.kernels.arguments import LatentShape
from atom_core.kernels.cpu import self_check
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.matrix import GROUP, Matrix
from atom_core.kernels.moe import Expert
from atom_core.kernels.reference.dequantize import dequantize
from tests.support.kernels import batches
from tests.support.kernels.matmuls import (
    ENCODINGS,
    encodings,
    matmul,
    repacked,
    rounded,
    run_experts,
    token_counts,
    whole_groups,
)
from tests.support.kernels.tensors import REFERENCE, assert_matches, random_matrix, strided, with_rounding
from tests.support.strategies import dtypes, seeds


@given(
    tokens=token_counts,
    inputs=st.integers(1, 700),
    outputs=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    encoding=encodings,
    dtype=dtypes,
    out_dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    bias=st.booleans(),
    seed=seeds,
)
@example(1100, 70, [50, 7], Encoding.OFFSET_INT4, torch.bfloat16, torch.float16, True, 0)
@example(2, 4100, [70], Encoding.FP4, torch.float16, torch.float16, False, 0)
@example(20, 4100, [70], Encoding.INT8, torch.float32, torch.float16, False, 0)
def test_linear(rounding, tokens, inputs, outputs, encoding, dtype, out_dtype, bias, seed):
    torch.manual_seed(seed)
    x = strided(tokens, inputs, dtype=dtype)
    matrices = [whole_groups(rows, inputs, encoding, bias) for rows in outputs]
    packed = [repacked(rounding, matrix).without_rows() for matrix in matrices]
    assert_matches(matmul(rounding, x, packed, out_dtype), matmul(REFERENCE, rounded(x), matrices, out_dtype))


@given(tokens=token_counts, inputs=st.integers(1, 700), outputs=st.integers(1, 150), encoding=encodings, seed=seeds)
def test_logits_of_8_bit_weights_also_take_what_rounding_left_over(rounding, tokens, inputs, outputs, encoding, seed):
    torch.manual_seed(seed)
    x = strided(tokens, inputs, dtype=torch.bfloat16)
    matrix = whole_groups(outputs, inputs, encoding, bias=True)
    taken = rounded(x)
    if encoding_spec(encoding).bits == 8:
        taken = taken + rounded(x.float() - taken)
    actual = matmul(rounding, x, [repacked(rounding, matrix).without_rows()], torch.float32)
    assert_matches(actual, matmul(REFERENCE, taken, [matrix], torch.float32))


@pytest.mark.parametrize("tokens", [1, 4, 20])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("level", [127.0, -127.0, 127 * 2.0**80, -127 * 2.0**-80, 0.0])
def test_no_code_overflows_at_the_extremes(rounding, encoding, level, tokens):
    """Each row repeats one byte, so that every partial sum grows as fast as it can."""
    columns = 17 * GROUP
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, columns // encoding.values_per_byte)
    matrix = Matrix(codes, scales=torch.ones(256, 1), encoding=encoding, columns=columns, block_columns=columns)
    x = torch.full((tokens, columns), level, dtype=torch.bfloat16)
    expected = x.double() @ dequantize(matrix).double().T
    actual = matmul(rounding, x, [repacked(rounding, matrix)], torch.float32)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_spoils_its_own_token_or_row_alone(rounding, encoding, value, tokens):
    torch.manual_seed(0)
    matrix = whole_groups(40, 100, encoding)._replace(zeros=None, block_rows=1, block_columns=GROUP, first_row=0)
    matrix = matrix._replace(scales=torch.rand(40, 4))
    x = torch.randn(tokens, 100).bfloat16()
    x[1, 70] = value
    matrix.scales[7, 1] = value
    expected = torch.ones(tokens, 40, dtype=torch.bool)
    expected[1] = False
    expected[:, 7] = False
    assert torch.equal(matmul(rounding, x, [repacked(rounding, matrix)], torch.bfloat16).isfinite(), expected)


def test_repacked_and_plain_matrices_share_a_call(rounding):
    torch.manual_seed(0)
    x = strided(9, 96, dtype=torch.float16)
    integers = whole_groups(20, 96, Encoding.OFFSET_INT4)
    plain = random_matrix(30, 96, torch.bfloat16)
    expected = [matmul(REFERENCE, rounded(x), [integers], x.dtype), matmul(REFERENCE, x, [plain], x.dtype)]
    assert_matches(matmul(rounding, x, [repacked(rounding, integers), plain], x.dtype), torch.cat(expected, dim=1))


def test_a_repacked_matrix_is_not_misread(rounding):
    matrix = repacked(rounding, whole_groups(20, 64, Encoding.INT8))
    x = torch.ones(1, 64)
    with pytest.raises(ValueError, match="cannot be cut"):
        matrix.rows(0, 4)
    with pytest.raises(ValueError, match="repacked by another build"):
        matmul(rounding, x, [matrix._replace(encoding=Encoding.OFFSET_INT8)], x.dtype)
    with pytest.raises(ValueError, match="packed"):
        matmul(rounding, x, [matrix._replace(packed=matrix.packed[:-1])], x.dtype)
    with pytest.raises(ValueError, match="weight"):
        matmul(rounding, x, [matrix.without_rows()._replace(packed=None)], x.dtype)


def expert_outputs(x, ids, weights, experts, round_intermediate):
    """The output, and for each token the most that one intermediate value adds to each of its elements."""
    out = torch.zeros(x.shape)
    largest_term = torch.zeros(x.shape)
    for index, expert in enumerate(experts):
        gate, up, down = (dequantize(matrix) for matrix in expert)
        intermediate = round_intermediate(functional.silu(x @ gate.T) * (x @ up.T))
        share = (weights * (ids == index)).sum(-1, keepdim=True)
        out += share * (intermediate @ down.T)
        largest_term += share * intermediate.abs().amax(-1, keepdim=True) * down.abs().amax(-1)
    return out, largest_term


@given(
    tokens=token_counts,
    hidden=st.integers(1, 150),
    width=st.integers(1, 200),
    encoding=encodings,
    seed=seeds,
)
def test_experts(rounding, tokens, hidden, width, encoding, seed):
    torch.manual_seed(seed)
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    experts = [Expert(*(whole_groups(*shape, encoding) for shape in shapes)) for _ in range(4)]
    packed = [Expert(*(repacked(rounding, matrix).without_rows() for matrix in expert)) for expert in experts]
    x = strided(tokens, hidden, dtype=torch.bfloat16)
    ids = (torch.rand(tokens, 2) ** 2 * 4).int()
    weights = torch.rand(tokens, 2)
    expected, largest_term = expert_outputs(rounded(x), ids, weights, experts, rounded)
    error = (run_experts(rounding, x, ids, weights, packed) - expected).abs()
    # The order of a sum can tip an intermediate value to the next level, which is rare.
    assert (error <= 2e-5 + 1e-5 * expected.abs() + largest_term / 127).all()
    assert (error > 2e-5 + 1e-5 * expected.abs()).any(-1).sum() <= 1 + tokens // 10


@given(tokens=st.integers(0, 90), hidden=st.integers(1, 5), width=st.integers(1, 250), whole=st.booleans(), seed=seeds)
@example(tokens=89, hidden=4, width=44, whole=True, seed=351)  # threads pack halves of one vector
def test_experts_in_bfloat16(every_cpu, tokens, hidden, width, whole, seed):
    """Either they round the intermediate values as torch does, or they keep them."""
    kernels = with_rounding(every_cpu)
    torch.manual_seed(seed)
    hidden *= GROUP
    width += -width % GROUP if whole else 0
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    experts = [Expert(*(random_matrix(*shape, torch.bfloat16) for shape in shapes)) for _ in range(4)]
    x = strided(tokens, hidden, dtype=torch.bfloat16)
    ids = (torch.rand(tokens, 1) ** 2 * 4).int()
    weights = torch.rand(tokens, 1)
    actual = run_experts(kernels, x, ids, weights, experts)
    kept, _ = expert_outputs(x.float(), ids, weights, experts, lambda values: values)
    narrowed, largest_term = expert_outputs(x.float(), ids, weights, experts, lambda values: values.bfloat16().float())
    error = torch.minimum((actual - kept).abs(), (actual - narrowed).abs())
    assert (error <= 2e-5 + largest_term * torch.finfo(torch.bfloat16).eps).all()
    assert (error > 2e-5).any(-1).sum() <= 2 + tokens // 5


@pytest.mark.parametrize("nope", [32, 21])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_latent_attention_in_both_forms(rounding, encoding, nope):
    shape = LatentShape(num_heads=3, kv_lora_rank=96, qk_nope_head_dim=nope, qk_rope_head_dim=8, v_head_dim=16)

    def run(kernels, prepare):
        torch.manual_seed(0)
        batch, pages, filled = batches.ragged_batch([(1, 40), (150, 0), (3, 100)], 16)
        tokens = len(batch.slots)
        plan = kernels.latent_plan(shape, 16)
        plan.update(batch)
        cache = batches.sparse_cache(pages, 16, 1, 104, torch.bfloat16, filled)
        kernels.write_cache(cache, strided(tokens, 1, 104, dtype=torch.bfloat16), plan)
        out = strided(tokens, 3, 16)
        kv_b_proj = prepare(whole_groups(3 * (nope + 16), 96, encoding))
        kernels.latent_attention(out, strided(tokens, 3, nope + 8), cache, kv_b_proj, plan, 0.15)
        return out

    expected = run(REFERENCE, lambda matrix: matrix)
    actual = run(rounding, lambda matrix: repacked(rounding, matrix))
    # Rounding Gaussian values to 8 bits moves them by about half a percent.
    assert ((actual - expected).flatten(1).norm(dim=1) < 0.02 * expected.flatten(1).norm(dim=1)).all()


def test_the_self_check_passes_a_sound_build_and_no_other(rounding):
    assert self_check.first_fault(rounding) is None

    def repack_wrongly(matrix):
        rounding.layout.repack(matrix)
        matrix.packed[len(matrix.packed) // 3] ^= 0x40

    broken = with_rounding(rounding)
    broken.layout.repack = repack_wrongly
    assert "OFFSET_INT8 weights is wrong" in self_check.first_fault(broken)
