"""Quantizing on load, its kernels, and weights in huge pages."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize
from atom_core.kernels.reference.quantize import guess_importance
from tests.support.core.logits import TOKENS, assert_logits, in_chunks
from tests.support.kernels.tensors import REFERENCE, assert_margins_intact, assert_matches, strided
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import prompt
from tests.support.models.rounding import quantized, save_rounded_copy
from tests.support.strategies import dtypes, seeds

encodings = st.sampled_from([Encoding.NONLINEAR4, Encoding.OFFSET_INT4, Encoding.OFFSET_INT8])


def groups_of(weight):
    return torch.nn.functional.pad(weight.float(), (0, -weight.shape[-1] % 32)).unflatten(-1, (-1, 32))


def levels_of(encoding):
    spec = encoding_spec(encoding)
    return torch.tensor(spec.levels or range(-spec.offset, spec.offset)).float()


@given(st.integers(8, 40), st.integers(32, 700), encodings, dtypes, seeds)
def test_quantize_is_as_close_as_its_reference_and_closer_than_plain_rounding(
    cpu, rows, columns, encoding, dtype, seed
):
    torch.manual_seed(seed)
    weight = strided(rows, columns, dtype=dtype)
    weight[0] = 0
    alike = torch.ones(columns)
    ours, theirs = (dequantize(quantized(kernels, weight, encoding, importance=alike)) for kernels in (cpu, REFERENCE))
    groups = groups_of(weight[1:])
    steps = groups.abs().amax(-1, keepdim=True) / (2 ** (encoding_spec(encoding).bits - 1) - 1)
    assert not ours[0].any()
    assert float((ours - weight).norm()) == pytest.approx(float((theirs - weight).norm()), rel=0.01)
    assert (ours - weight).norm() < ((groups / steps).round() * steps - groups).norm()


@given(st.integers(1, 20), st.integers(1, 700), encodings, dtypes, dtypes, st.sampled_from([1e-3, 1, 300]), seeds)
def test_each_weight_gets_its_nearest_level(cpu, rows, columns, encoding, dtype, scale_dtype, size, seed):
    torch.manual_seed(seed)
    weight = strided(rows, columns, dtype=dtype, scale=size)
    matrix = quantized(cpu, weight, encoding, scale_dtype)
    scales = matrix.scales.float().repeat_interleave(32, dim=1)[:, :columns]
    least = (weight.float()[..., None] - scales[..., None] * levels_of(encoding)).abs().amin(-1)
    assert ((dequantize(matrix) - weight.float()).abs() <= least + 1e-4 * scales.abs()).all()


@given(st.integers(16, 40), st.integers(256, 700), encodings, seeds)
def test_important_columns_get_less_error(cpu, rows, columns, encoding, seed):
    torch.manual_seed(seed)
    weight = strided(rows, columns)
    importance = torch.where(torch.rand(columns) < 0.1, 100.0, 1.0)

    def error(kernels, given):
        rounded = dequantize(quantized(kernels, weight, encoding, importance=given))
        return float(((rounded - weight).square() * importance).sum().sqrt())

    assert error(cpu, importance) == pytest.approx(error(REFERENCE, importance), rel=0.05)
    assert error(cpu, importance) < 0.9 * error(cpu, torch.ones(columns))


@given(st.integers(1, 200), st.integers(32, 300) | st.integers(1000, 1100), encodings, dtypes, seeds)
def test_importance_is_guessed_as_in_the_reference(cpu, rows, columns, encoding, dtype, seed):
    torch.manual_seed(seed)
    weight = strided(rows, columns, dtype=dtype).mul_(torch.randn(columns).mul(0.4).exp())
    guessed = quantized(cpu, weight, encoding)
    told = quantized(cpu, weight, encoding, importance=guess_importance(weight, encoding))
    # The sums are made in another order, which can tip a tie. A last group of few columns is full of ties.
    assert (guessed.scales != told.scales)[:, : columns // 32].sum() <= 1 + told.scales.numel() // 100


def test_the_table_has_less_error_than_even_levels(cpu):
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    table, even = (
        dequantize(quantized(cpu, weight, one)) - weight for one in (Encoding.NONLINEAR4, Encoding.OFFSET_INT4)
    )
    assert table.square().sum() < 0.92 * even.square().sum()


@pytest.mark.parametrize("encoding", [Encoding.FP4, Encoding.INT8, Encoding.UINT4])
def test_other_encodings_are_refused(cpu, encoding):
    for kernels in (cpu, REFERENCE):
        with pytest.raises(ValueError, match="weights are quantized to"):
            quantized(kernels, torch.ones(2, 32), encoding)


@given(st.integers(1, 4), st.integers(1, 110), st.integers(1, 40), encodings, dtypes, seeds)
@example(1, 50, 129, Encoding.OFFSET_INT4, torch.float16, 0)
@example(2, 3, 261, Encoding.OFFSET_INT8, torch.float32, 0)
def test_matmuls_with_groups_of_32(cpu, tokens, rows, groups, encoding, scale_dtype, seed):
    torch.manual_seed(seed)
    x = strided(tokens, 32 * groups)
    matrix = quantized(REFERENCE, torch.randn(rows, 32 * groups) / (32 * groups) ** 0.5, encoding, scale_dtype)
    actual = strided(tokens, rows)
    expected = strided(tokens, rows)
    cpu.linear(actual, x, [matrix])
    REFERENCE.linear(expected, x, [matrix])
    assert_matches(actual, expected)
    assert_margins_intact(actual)


@given(
    st.integers(1, 30) | st.integers(31, 600),
    st.integers(1, 70),
    st.sampled_from([16, 48]) | st.integers(1, 300),
    seeds,
)
def test_matmuls_of_bfloat16_in_pairs(every_cpu, tokens, rows, pairs, seed):
    torch.manual_seed(seed)
    x = torch.randn(tokens, 2 * pairs).bfloat16()
    weight = (torch.randn(rows, 2 * pairs) / pairs**0.5).bfloat16()
    actual = strided(tokens, rows)
    expected = strided(tokens, rows)
    for kernels, out in ((every_cpu, actual), (REFERENCE, expected)):
        kernels.linear(out, x, [Matrix(weight, weight[:, 0].contiguous())])
    assert_matches(actual, expected)


@pytest.mark.parametrize("name", ["llama-tied-biased", "gpt-oss", "deepseek-v3"])
def test_models_shrink_and_match_a_copy_with_the_same_rounded_weights(tiny, tmp_path, monkeypatch, name):
    stored = (tiny(name) / "model.safetensors").read_bytes()
    sizes = {32: Runner(tiny(name)).model.weight_bytes}
    for bits in (8, 4):
        monkeypatch.setenv("ATOM_QUANTIZE", f"int{bits}")
        runner = Runner(tiny(name))
        sizes[bits] = runner.model.weight_bytes
        rounded = save_rounded_copy(runner.model.kernels, tiny(name), tmp_path / str(bits), bits)
        expected = reference.logits(rounded, TOKENS)
        assert_logits(runner.logits(TOKENS), expected)
        assert_logits(in_chunks(runner.model, 1), expected)
    assert sizes[32] * 0.6 > sizes[8] > sizes[4]
    assert (tiny(name) / "model.safetensors").read_bytes() == stored


def test_weights_beyond_the_scales_are_refused(tiny, tmp_path, monkeypatch):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(1e9))
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    with pytest.raises(CheckpointError, match="too large"):
        Runner(folder)


def test_huge_pages_hold_a_copy(tiny, tmp_path, monkeypatch):
    folder = checkpoints.copy(tiny("gpt-oss"), tmp_path)
    monkeypatch.setenv("ATOM_HUGE_PAGES", "1")
    runner = Runner(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert torch.equal(runner.logits(prompt(9)), Runner(tiny("gpt-oss")).logits(prompt(9)))
