"""The ops of Mamba-2 and of short convolutions, and MLPs with no gate, against their references."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import SQUARED_RELU, Expert, Mlp, MlpWorkspace
from atom_core.layers.recurrent.ops import ScanWeights, selective_scan, short_conv
from tests.support.kernels.tensors import assert_like_reference, strided
from tests.support.strategies import dtypes, seeds

lengths = st.lists(st.integers(1, 2) | st.integers(1, 70), min_size=1, max_size=3)


def segments_of(lengths):
    """The first request is new, in slot 0. The second goes on in place, the third moves, and the last keeps no state.

    Also returns the number of tokens, one of which is padding.
    """
    slots = [*[(-1, 0), (1, 1), (2, 3)][: len(lengths)], (2, -1)]
    lengths = [*lengths, min(lengths[0], 32)]
    rows = [[sum(lengths[:i]), length, *slots[i]] for i, length in enumerate(lengths)]
    return torch.tensor([*rows, [0] * 4]), sum(lengths) + 1


def scan_arguments(tokens, groups, group_size, state_size, head_dim, dtype, limits=(0.0, math.inf)):
    heads = groups * group_size
    out, x, gates = (strided(tokens, heads, head_dim, dtype=dtype) for _ in range(3))
    b, c = (strided(tokens, groups, state_size, dtype=dtype) for _ in range(2))
    c /= state_size**0.5  # so that the outputs are about as large as the inputs
    weights = ScanWeights(strided(heads) - 2, strided(heads, dtype=dtype), strided(heads), *limits)
    state = strided(4, heads, state_size, head_dim)
    state[0] = torch.nan
    time_steps = strided(tokens, heads, dtype=dtype)
    return {
        "out": out,
        "x": x,
        "b": b,
        "c": c,
        "time_steps": time_steps,
        "gates": gates,
        "weights": weights,
        "state": state,
    }


@given(lengths, st.integers(1, 90), st.integers(1, 4), st.booleans(), st.booleans(), dtypes, seeds)
def test_short_conv(cpu, lengths, width, taps, has_bias, silu, dtype, seed):
    def run(kernels):
        segments, tokens = segments_of(lengths)
        history = strided(4, taps - 1, 2, width)
        history[0] = torch.nan
        x = strided(tokens, 2, width, dtype=dtype)
        bias = strided(2, width, dtype=dtype) if has_bias else None
        kernels.custom(short_conv, x, strided(taps, 2, width, dtype=dtype), bias, silu, history, segments)
        return x, history

    assert_like_reference(cpu, seed, run)


@given(
    lengths,
    st.tuples(st.integers(1, 2), st.integers(1, 11), st.integers(1, 21), st.integers(1, 90)),
    st.sampled_from([(0.0, math.inf), (0.4, 0.9)]),
    st.booleans(),
    dtypes,
    seeds,
)
@example([40, 1, 1], (2, 19, 128, 64), (0.0, math.inf), True, torch.float32, 0)
def test_selective_scan(cpu, lengths, sizes, limits, is_gated, dtype, seed):
    def run(kernels):
        segments, tokens = segments_of(lengths)
        arguments = scan_arguments(tokens, *sizes, dtype, limits) | ({} if is_gated else {"gates": None})
        kernels.custom(selective_scan, **arguments, segments=segments)
        return arguments["out"], arguments["state"]

    assert_like_reference(cpu, seed, run)


@given(st.sets(st.integers(1, 99), max_size=5), st.integers(1, 21), st.integers(1, 90), seeds)
def test_a_scan_has_the_same_bits_however_it_is_cut(cpu, cuts, state_size, head_dim, seed):
    def run(bounds):
        torch.manual_seed(seed)
        arguments = scan_arguments(100, 2, 9, state_size, head_dim, torch.float32)
        for start, end in pairwise(bounds):
            segments = torch.tensor([[start, end - start, 0 if start else -1, 0]])
            cpu.custom(selective_scan, **arguments, segments=segments)
        return arguments["out"], arguments["state"]

    assert all(map(torch.equal, run([0, 100]), run([0, *sorted(cuts), 100])))


@pytest.mark.parametrize("name", ["x", "b", "c", "time_steps", "gates"])
def test_a_scan_passes_on_a_nan_and_keeps_it_within_its_request(cpu, name):
    arguments = scan_arguments(6, 1, 2, 5, 7, torch.float32, limits=(0.1, 0.5))
    arguments[name][1] = torch.nan
    cpu.custom(selective_scan, **arguments, segments=torch.tensor([[0, 3, -1, 0], [3, 3, 1, 1]]))
    assert arguments["out"][1].isnan().all()
    assert arguments["out"][[0, 3, 4, 5]].isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segments": torch.tensor([[0, 7, -1, 0]])}, "leaves the step"),
        ({"segments": torch.tensor([[0, 6, 4, 0]])}, "from slot 4"),
        ({"b": torch.ones(6, 3, 5), "c": torch.ones(6, 3, 5)}, "3 groups do not divide 2 heads"),
        ({"state": torch.ones(4, 2, 7, 5)}, "state"),
        ({"gates": torch.ones(5, 2, 7)}, "gates"),
    ],
)
def test_a_scan_refuses_what_would_leave_its_memory(cpu, changes, message):
    arguments = scan_arguments(6, 1, 2, 5, 7, torch.float32) | {"segments": torch.tensor([[0, 6, -1, 0]])}
    with pytest.raises(ValueError, match=message):
        cpu.custom(selective_scan, **arguments | changes)


@given(st.integers(0, 40), st.integers(1, 70), st.integers(1, 90), seeds)
def test_experts_with_no_gate(cpu, tokens, hidden_size, width, seed):
    def expert():
        up = Matrix(strided(width, hidden_size) / hidden_size**0.5)
        return Expert(up, up, Matrix(strided(hidden_size, width) / width**0.5))

    def run(kernels):
        out, x, shared = (strided(tokens, hidden_size) for _ in range(3))
        table = kernels.expert_table([expert() for _ in range(3)], torch.arange(3), SQUARED_RELU)
        choices = (torch.rand(tokens, 3).topk(2).indices.int(), torch.rand(tokens, 2))
        workspace = MlpWorkspace(torch.empty(tokens, 2 * width), shared)
        kernels.moe_with_shared(out, x, *choices, table, SQUARED_RELU, Mlp(expert(), SQUARED_RELU), workspace)
        return [out]

    assert_like_reference(cpu, seed, run)


def test_a_squared_relu_hides_nothing_that_is_not_finite(cpu):
    x = torch.tensor([[torch.nan, torch.inf, -torch.inf]])
    cpu.gated_activation(x, x, x, SQUARED_RELU)
    assert not x.isfinite().any()
