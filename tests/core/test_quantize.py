"""Quantizing on load, its kernels, and weights in huge pages."""

import shutil

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize
from tests.support.core.logits import TOKENS, assert_logits, in_chunks
from tests.support.kernels.tensors import REFERENCE, assert_margins_intact, assert_matches, strided
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import prompt
from tests.support.strategies import dtypes, seeds

bit_counts = st.sampled_from([4, 8])


def quantized(kernels, weight, bits, scale_dtype=torch.float16):
    rows, columns = weight.shape
    scales = torch.empty(rows, -(-columns // 32), dtype=scale_dtype)
    values = torch.empty(rows, scales.shape[1] * 4 * bits, dtype=torch.uint8)
    kernels.quantize(values, scales, weight, bits)
    return Matrix(
        values, None, scales, None, Encoding.OFFSET_INT4 if bits == 4 else Encoding.OFFSET_INT8, columns, 1, 32
    )


@given(st.integers(8, 40), st.integers(32, 700), bit_counts, dtypes, seeds)
def test_quantize_is_as_close_as_its_reference_and_closer_than_plain_rounding(cpu, rows, columns, bits, dtype, seed):
    torch.manual_seed(seed)
    weight = strided(rows, columns, dtype=dtype)
    weight[0] = 0
    error, expected = ((dequantize(quantized(kernels, weight, bits)) - weight).norm() for kernels in (cpu, REFERENCE))
    groups = torch.nn.functional.pad(weight[1:].float(), (0, -columns % 32)).view(-1, 32)
    steps = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert float(error) == pytest.approx(float(expected), rel=0.01)
    assert error < ((groups / steps).round() * steps - groups).norm()


@given(st.integers(1, 4), st.integers(1, 110), st.integers(1, 40), bit_counts, dtypes, seeds)
@example(1, 50, 129, 4, torch.float16, 0)
@example(2, 3, 261, 8, torch.float32, 0)
def test_matmuls_with_groups_of_32(cpu, tokens, rows, groups, bits, scale_dtype, seed):
    torch.manual_seed(seed)
    x = strided(tokens, 32 * groups)
    matrix = quantized(REFERENCE, torch.randn(rows, 32 * groups) / (32 * groups) ** 0.5, bits, scale_dtype)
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


def save_rounded_copy(source, folder, bits):
    """The checkpoint with the weights that quantizing leaves: every projection rounded, and the head in 8 bits."""
    kernels = CpuKernels(torch.device("cpu"))

    def rounded(weight, bits):
        return dequantize(quantized(kernels, weight.flatten(0, -2).contiguous(), bits)).view(weight.shape)

    def round_all(tensors):
        tensors["lm_head.weight"] = rounded(tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]), 8)
        for name, weight in tensors.items():
            if name.endswith(("_proj.weight", "_mqa.weight")):
                tensors[name] = rounded(weight, bits)
            elif name.endswith("_proj"):  # GPT-OSS's stacks, inputs first
                tensors[name] = rounded(weight.mT, bits).mT.contiguous()

    checkpoints.edit_tensors(shutil.copytree(source, folder), round_all)
    checkpoints.edit_config(folder, tie_word_embeddings=False)
    return folder


@pytest.mark.parametrize("name", ["llama-tied-biased", "gpt-oss", "deepseek-v3"])
def test_models_shrink_and_match_a_copy_with_the_same_rounded_weights(tiny, tmp_path, monkeypatch, name):
    stored = (tiny(name) / "model.safetensors").read_bytes()
    sizes = {32: Runner(tiny(name)).model.weight_bytes}
    for bits in (8, 4):
        monkeypatch.setenv("ATOM_QUANTIZE", f"int{bits}")
        runner = Runner(tiny(name))
        sizes[bits] = runner.model.weight_bytes
        expected = reference.logits(save_rounded_copy(tiny(name), tmp_path / str(bits), bits), TOKENS)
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
