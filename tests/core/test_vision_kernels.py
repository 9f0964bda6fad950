"""The ops of UNets and VAEs, against their definitions."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.layers.vision.ops import Window, convolve, group_norm
from tests.support.kernels.tensors import assert_like_reference, assert_margins_intact, random_matrix, strided
from tests.support.strategies import dtypes, seeds

windows = st.builds(Window, st.integers(1, 3), st.integers(1, 2), st.integers(0, 1), st.integers(1, 2))
sides = st.integers(3, 20)
whole_groups = st.sampled_from([32, 96, 160])


@given(windows, sides, sides, st.integers(1, 40) | whole_groups, st.integers(1, 70), dtypes, st.booleans(), seeds)
@example(Window(3, 1, 1), 17, 33, 32, 130, torch.bfloat16, True, 0)
def test_convolve(every_cpu, window, height, width, channels, outputs, dtype, adds, seed):
    def run(kernels):
        out = strided(2, window.output_side(height), window.output_side(width), outputs, dtype=dtype)
        filters = random_matrix(outputs, window.size**2 * channels, dtype, bias=True)
        addend = strided(2, 1, 1, outputs, dtype=dtype).expand_as(out) if adds else None
        kernels.custom(convolve, out, strided(2, height, width, channels, dtype=dtype), filters, window, addend)
        assert_margins_intact(out)
        return [out]

    assert_like_reference(every_cpu, seed, run)


@given(windows, sides, sides, st.sampled_from([5, 32, 96]), st.integers(1, 70), seeds)
def test_integer_filters_give_the_bits_of_a_linear_layer(rounding, window, height, width, channels, outputs, seed):
    torch.manual_seed(seed)
    filters = random_matrix(outputs, window.size**2 * channels, Encoding.INT8, bias=True, block_widths=[32])
    filters = filters._replace(packed=torch.empty(rounding.layout.packed_size(filters), dtype=torch.uint8))
    rounding.layout.repack(filters)
    x = strided(2, height, width, channels, dtype=torch.bfloat16)
    actual = x.new_empty(2, window.output_side(height), window.output_side(width), outputs)
    rounding.custom(convolve, actual, x, filters, window)

    upscaled = x.repeat_interleave(window.upscale, 1).repeat_interleave(window.upscale, 2)
    padded = functional.pad(upscaled, (0, 0, *[window.padding] * 4))
    patches = padded.unfold(1, window.size, window.stride).unfold(2, window.size, window.stride)
    rows = patches.movedim(3, -1).flatten(3).flatten(0, 2).contiguous()
    expected = x.new_empty(len(rows), outputs)
    rounding.linear(expected, rows, [filters])
    assert torch.equal(actual.flatten(0, 2), expected)


def with_one_scale_a_row(outputs, columns):
    levels = torch.randint(-127, 128, (outputs, columns), dtype=torch.int8).view(torch.uint8)
    scales = (torch.rand(outputs, 1) + 0.5) * columns**-0.5 / 100
    return Matrix(levels, strided(outputs), scales, None, Encoding.INT8, columns, block_columns=columns)


@given(windows, sides, sides, whole_groups, st.integers(1, 140), dtypes, seeds)
@example(Window(1), 1, 300, 416, 65, torch.bfloat16, 0)
def test_filters_with_one_scale_a_row(every_cpu, window, height, width, channels, outputs, dtype, seed):
    """The inputs are exact in 8 bits, with a scale for each 128 channels of a pixel."""

    def run(kernels):
        levels = torch.randint(-127, 128, (2, height, width, channels))
        levels[..., ::128] = 127
        scales = 2.0 ** torch.randint(-9, -5, levels[..., ::128].shape)
        x = strided(*levels.shape, dtype=dtype).copy_(levels * scales.repeat_interleave(128, -1)[..., :channels])
        out = strided(2, window.output_side(height), window.output_side(width), outputs)
        kernels.custom(convolve, out, x, with_one_scale_a_row(outputs, window.size**2 * channels), window)
        assert_margins_intact(out)
        return [out]

    assert_like_reference(every_cpu, seed, run)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounded_inputs_err_by_half_a_level_and_keep_what_is_not_finite(every_cpu, bad):
    x = torch.randn(1, 1, 50, 160, generator=torch.manual_seed(0)).bfloat16()
    x[0, 0, 7, 150] = bad
    x[0, 0, 9] = 0
    identity = Matrix(torch.eye(160).byte(), None, torch.ones(160, 1), None, Encoding.INT8, 160, block_columns=160)
    out = torch.empty(x.shape)
    every_cpu.custom(convolve, out, x, identity, Window(1))
    assert not out[0, 0, 7].isfinite().any()
    is_close = (out - x).abs() <= x.float().abs().amax(-1, keepdim=True) / 253
    assert is_close[0, 0].all(1).tolist() == [pixel != 7 for pixel in range(50)]


@given(st.integers(8, 300), st.integers(1, 5), st.integers(1, 20), dtypes, st.booleans(), seeds)
def test_group_norm(cpu, pixels, groups, group_size, dtype, silu, seed):
    def run(kernels):
        channels = groups * group_size
        out = strided(2, pixels, channels, dtype=dtype)
        x = strided(2, pixels, channels, dtype=dtype).add_(3)
        kernels.custom(group_norm, out, x, strided(channels), strided(channels, dtype=dtype), groups, 1e-5, silu)
        assert_margins_intact(out)
        return [out]

    assert_like_reference(cpu, seed, run)


def test_a_large_mean_does_not_swamp_a_groups_variance(cpu):
    x = torch.randn(1, 1000, 8, generator=torch.manual_seed(0)) + 3000
    out = torch.empty_like(x)
    cpu.custom(group_norm, out, x, torch.ones(8), torch.zeros(8), 2, 1e-5)
    torch.testing.assert_close(out.double(), functional.group_norm(x.mT.double(), 2).mT, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("window", "side", "message"),
    [
        (Window(3, 0), 2, "out of range"),
        (Window(3, 1, -1), 2, "out of range"),
        (Window(3), 3, "out has size 3"),
        (Window(2), 3, "filters has size 18"),
    ],
)
def test_a_window_that_does_not_fit_is_refused(cpu, window, side, message):
    filters = random_matrix(5, 18, torch.float32)
    with pytest.raises(ValueError, match=message):
        cpu.custom(convolve, torch.empty(1, side, side, 5), torch.ones(1, 4, 4, 2), filters, window)
