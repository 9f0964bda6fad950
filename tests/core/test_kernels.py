"""The CPU kernels against their torch references, on every instruction set."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.arguments import Growth
from atom_core.kernels.encodings import Encoding, EncodingSpec
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import GELU_TANH, SILU, Activation
from tests.support.kernels.tensors import (
    QUANTIZED,
    REFERENCE,
    assert_margins_intact,
    assert_matches,
    random_matrix,
    strided,
)
from tests.support.strategies import dtypes, seeds, storages


@given(
    tokens=st.integers(0, 40),
    inputs=st.integers(1, 600),
    outputs=st.lists(st.integers(1, 110), min_size=1, max_size=3),
    stored=storages,
    dtype=dtypes,
    bias=st.booleans(),
    seed=seeds,
)
@example(tokens=1100, inputs=300, outputs=[50, 7], stored=torch.bfloat16, dtype=torch.float32, bias=True, seed=0)
@example(tokens=130, inputs=1030, outputs=[200], stored=torch.float16, dtype=torch.bfloat16, bias=False, seed=0)
@example(tokens=5, inputs=2100, outputs=[9], stored=Encoding.OFFSET_INT4, dtype=torch.float32, bias=False, seed=0)
def test_linear(every_cpu, tokens, inputs, outputs, stored, dtype, bias, seed):
    torch.manual_seed(seed)
    x = strided(tokens, inputs, dtype=dtype)
    matrices = [random_matrix(rows, inputs, stored, bias) for rows in outputs]
    actual, expected = (strided(tokens, sum(outputs), dtype=dtype) for _ in range(2))
    every_cpu.linear(actual, x, matrices)
    REFERENCE.linear(expected, x, matrices)
    assert_matches(actual, expected)
    assert_margins_intact(actual)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_linear_reads_weights_at_odd_addresses(cpu, tokens, stored):
    weight = (torch.randn(50, 70) / 8).to(stored)
    x = torch.randn(tokens, 70)
    odd = torch.frombuffer(bytearray(b"\0" + weight.view(torch.uint8).numpy().tobytes()), dtype=stored, offset=1)
    actual = torch.empty(tokens, 50)
    cpu.linear(actual, x, [Matrix(odd.view(50, 70))])
    assert_matches(actual, x @ weight.float().T)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("encoding", QUANTIZED)
def test_every_code_decodes_exactly(cpu, encoding, tokens):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0  # FP8's NaN
    matrix = Matrix(codes[:, None], None, torch.ones(256, 1), None, encoding, 1, 1, 1)
    actual, expected = torch.empty(2, tokens, 256)
    cpu.linear(actual, torch.ones(tokens, 1), [matrix])
    REFERENCE.linear(expected, torch.ones(tokens, 1), [matrix])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_fp8_code_decodes_exactly_in_whole_lines(every_cpu, dtype, tokens):
    codes = torch.arange(256, dtype=torch.uint8)
    rows = torch.cat([codes[:128].diag(), codes[128:].diag()])
    matrix = Matrix(rows, None, torch.ones(256, 1), None, Encoding.FP8, 128, 1, 128)
    actual = torch.empty(tokens, 256)
    every_cpu.linear(actual, torch.ones(tokens, 128, dtype=dtype), [matrix])
    expected = codes.view(torch.float8_e4m3fn).float().expand(tokens, -1)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("spec", [EncodingSpec("unsigned", 7), EncodingSpec("nonlinear", 4, levels=tuple(range(16)))])
def test_an_encoding_that_is_not_compiled_is_refused_by_name(cpu, monkeypatch, spec):
    monkeypatch.setattr(Encoding.UINT4, "_value_", spec)
    monkeypatch.setattr(cpu._library, "_encodings", {})
    with pytest.raises(ValueError, match="not compiled for the weight encoding UINT4"):
        cpu.linear(torch.empty(1, 4), torch.ones(1, 32), [random_matrix(4, 32, Encoding.UINT4)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_exact(cpu, dtype):
    def convert(row, to):
        out = torch.empty(1, len(row), dtype=to)
        cpu.embed(out, row[None], torch.tensor([0]))
        torch.testing.assert_close(out[0], row.to(to), atol=0, rtol=0, equal_nan=True)

    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    convert(every_value, torch.float32)
    ties = every_value.float()[1:] / 2 + every_value.float()[:-1] / 2
    any_bits = (
        torch.randint(-(2**31), 2**31, (200_000,), generator=torch.Generator().manual_seed(0)).int().view(torch.float32)
    )
    convert(torch.cat([ties, any_bits, torch.tensor([65519.9, 65520.0, torch.inf, -torch.inf])]), dtype)


@given(ids=st.lists(st.integers(0, 8)), width=st.integers(1, 70), stored=dtypes, dtype=dtypes, wide_ids=st.booleans())
def test_embed(cpu, ids, width, stored, dtype, wide_ids):
    table = strided(9, width, dtype=stored)
    ids = torch.tensor(ids, dtype=torch.int64 if wide_ids else torch.int32)
    actual, expected = (strided(len(ids), width, dtype=dtype) for _ in range(2))
    cpu.embed(actual, table, ids)
    REFERENCE.embed(expected, table, ids)
    assert torch.equal(actual, expected)
    assert_margins_intact(actual)


@given(ids=st.lists(st.integers(0, 19), max_size=9), first_id=st.integers(0, 11), dtype=dtypes)
def test_embed_shard(cpu, ids, first_id, dtype):
    table = strided(9, 40, dtype=dtype)
    actual, expected = (strided(len(ids), 40, dtype=dtype) for _ in range(2))
    cpu.embed_shard(actual, table, torch.tensor(ids, dtype=torch.int64), first_id, 20)
    REFERENCE.embed_shard(expected, table, torch.tensor(ids, dtype=torch.int64), first_id, 20)
    assert torch.equal(actual, expected)


@given(
    rows=st.lists(st.integers(0, 9), min_size=1, max_size=2),
    width=st.integers(1, 300),
    dtype=dtypes,
    adds=st.booleans(),
    seed=seeds,
)
def test_scale(cpu, rows, width, dtype, adds, seed):
    def run(kernels):
        torch.manual_seed(seed)
        out, x = (strided(*rows, width, dtype=dtype) for _ in range(2))
        kernels.scale(out, x, -0.5, out if adds else None)
        return out

    actual = run(cpu)
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)


@given(tokens=st.integers(0, 9), pairs=st.integers(1, 40), offset=st.integers(-127, 0), seed=seeds)
def test_rope_angles_along_several_axes(cpu, tokens, pairs, offset, seed):
    def run(kernels):
        torch.manual_seed(seed)
        out = strided(tokens, 2, pairs)
        kernels.rope_angles(
            out, torch.randint(900, (tokens, 3)), torch.rand(pairs), 0.9, torch.randint(3, (pairs,)), offset
        )
        return out

    assert_matches(run(cpu), run(REFERENCE))


@given(
    rows=st.lists(st.integers(0, 9), min_size=1, max_size=2),
    width=st.integers(1, 300),
    stored=dtypes,
    dtype=dtypes,
    with_residual=st.booleans(),
    seed=seeds,
)
def test_rms_norm(cpu, rows, width, stored, dtype, with_residual, seed):
    def run(kernels):
        torch.manual_seed(seed)
        x, residual = (strided(*rows, width, dtype=dtype) for _ in range(2))
        kernels.rms_norm(x, x, strided(width, dtype=stored), 0.1, residual if with_residual else None, 0.75)
        return x, residual

    for actual, expected in zip(run(cpu), run(REFERENCE), strict=True):
        assert_matches(actual, expected)
        assert_margins_intact(actual)


@given(
    positions=st.lists(st.integers(0, 1_000_000), max_size=9),
    heads=st.integers(1, 5),
    pairs=st.integers(1, 40),
    unrotated=st.integers(0, 9),
    interleaved=st.booleans(),
    dtype=dtypes,
    seed=seeds,
)
def test_rope(cpu, positions, heads, pairs, unrotated, interleaved, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        x = strided(len(positions), heads, 2 * pairs + unrotated, dtype=dtype)
        angles = strided(len(positions), 2, pairs)
        growth = Growth(rate=0.1, period=100) if seed % 2 else None
        kernels.rope_angles(angles, torch.tensor(positions, dtype=torch.int64), torch.rand(pairs), 1.25, growth=growth)
        kernels.rope(x, angles, interleaved)
        return x, angles

    for actual, expected in zip(run(cpu), run(REFERENCE), strict=True):
        assert_matches(actual, expected)
        assert_margins_intact(actual)


@given(
    tokens=st.integers(0, 9),
    width=st.integers(1, 2500),
    scale=st.sampled_from([1, 100]),
    activation=st.sampled_from([SILU, GELU_TANH, Activation(gate_cap=4.0, up_cap=2.5)]),
    dtype=dtypes,
    seed=seeds,
)
def test_gated_activation(cpu, tokens, width, scale, activation, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        gate = strided(tokens, width, dtype=dtype, scale=scale)
        kernels.gated_activation(gate, gate, strided(tokens, width, dtype=dtype), activation)
        return gate

    actual = run(cpu)
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)
