"""The unquantized matrices of encoders, repacked in 16 bits."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Expert, Mlp
from tests.support.kernels.matmuls import matmul, repacked
from tests.support.kernels.tensors import strided, with_rounding
from tests.support.strategies import dtypes, seeds


@pytest.fixture(scope="session")
def pairing(every_cpu):
    kernels = with_rounding(every_cpu)
    if not kernels.layout.packed_size(Matrix(torch.empty(1, 2), columns=2)):
        pytest.skip("this build has no dot products of 16-bit integers")
    return kernels


def in_pairs(kernels, weight, bias=None):
    """It stays plain where this build would leave it so."""
    matrix = Matrix(weight, bias, columns=weight.shape[1])
    return repacked(kernels, matrix).without_rows() if kernels.layout.packed_size(matrix) else matrix


def errors(actual, expected):
    return (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)


@given(pairs=st.integers(1, 300), rows=st.integers(1, 200), stored=dtypes, dtype=dtypes, out_dtype=dtypes, seed=seeds)
@example(2048, 97, torch.float32, torch.float16, torch.float32, 0)
@example(2152, 97, torch.bfloat16, torch.bfloat16, torch.bfloat16, 0)
def test_a_matmul_is_right_and_has_the_same_bits_among_any_tokens(pairing, pairs, rows, stored, dtype, out_dtype, seed):
    torch.manual_seed(seed)
    weight = strided(rows, 2 * pairs, dtype=stored)
    bias = torch.randn(rows)
    matrix = in_pairs(pairing, weight, bias)
    counts = [*range(8), 13, 40]
    x = strided(sum(counts), 2 * pairs, dtype=stored if stored == torch.bfloat16 else dtype)
    together = matmul(pairing, x, [matrix], out_dtype)
    expected = x.double() @ weight.double().T + bias
    # Each factor is off by at most half a step, which is a 32,767th of its row's length or less.
    lengths = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    bound = lengths * (1e-6 if stored == torch.bfloat16 else 2 / 32767) + expected.abs() * torch.finfo(out_dtype).eps
    assert ((together - expected).abs() <= bound + 1e-6).all()
    assert torch.cat([matmul(pairing, part, [matrix], out_dtype) for part in x.split(counts)]).equal(together)


@pytest.mark.parametrize("columns", [2, 4096])
@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_no_sum_of_integers_overflows(pairing, columns, size):
    """Parallel rows have the largest product."""
    rows = torch.stack([torch.ones(columns), -torch.ones(columns), torch.eye(columns)[0], torch.rand(columns)]) * size
    actual = matmul(pairing, rows, [in_pairs(pairing, rows)], torch.float32)
    assert errors(actual, rows.double() @ rows.double().T).max() < 2e-3


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_spoils_only_its_token_or_its_row(pairing, value):
    x = torch.randn(4, 70)
    weight = torch.randn(5, 70)
    x[0] = weight[0] = 0
    x[1, 69] = weight[3, 2] = value
    out = matmul(pairing, x, [in_pairs(pairing, weight)], torch.float16)
    assert out.isfinite().equal((x @ weight.T).isfinite())


@pytest.mark.parametrize(("stored", "dtype"), [(torch.float32, torch.float16), (torch.bfloat16, torch.bfloat16)])
@pytest.mark.parametrize("num_tokens", [1, 50])
def test_a_gated_mlp(pairing, stored, dtype, num_tokens):
    torch.manual_seed(0)
    weights = [(torch.randn(shape) / 10).to(stored) for shape in [(202, 96), (202, 96), (96, 202)]]
    x = torch.randn(num_tokens, 96).to(dtype)
    out = torch.empty_like(x)
    mlp = Mlp(Expert(*(in_pairs(pairing, weight) for weight in weights)))
    pairing.gated_mlp(out, x, mlp, x.new_empty(num_tokens, 404))
    gate, up, down = (weight.double().T for weight in weights)
    expected = (torch.nn.functional.silu(x.double() @ gate) * (x.double() @ up)) @ down
    assert errors(out, expected).max() < torch.finfo(dtype).eps


def test_misuse_is_refused(pairing):
    matrix = in_pairs(pairing, torch.randn(40, 64))
    x = torch.randn(3, 64)
    with pytest.raises(ValueError, match="packed"):
        matmul(pairing, x, [matrix._replace(packed=matrix.packed[:-1])], x.dtype)
    with pytest.raises(ValueError, match="another build"):
        matmul(pairing, x[:, :62], [matrix._replace(columns=62)], x.dtype)
    with pytest.raises(ValueError, match="must be quantized"):
        pairing.embed_quantized(x, matrix, torch.arange(3), 0, 40)
    if (matrix := in_pairs(pairing, torch.randn(40, 64).bfloat16())).packed is not None:
        with pytest.raises(ValueError, match="only activations of that dtype"):
            matmul(pairing, x, [matrix], x.dtype)
