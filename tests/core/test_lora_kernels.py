"""The ops of LoRA against their torch references, and the bits of the tokens that have no LoRA."""

from itertools import accumulate

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.arguments import LowRank
from atom_core.kernels.moe import SILU, Expert, Mlp, MlpWorkspace
from tests.support.kernels.tensors import (
    REFERENCE,
    assert_like_reference,
    assert_margins_intact,
    assert_matches,
    random_matrix,
    strided,
)
from tests.support.strategies import dtypes, seeds, storages


def random_update(inputs, outputs, lora, first_output, dtype, *experts):
    """Half of them have gains."""
    rank = int(torch.randint(1, 20, ()))
    down = strided(*experts, rank, inputs, dtype=dtype, scale=inputs**-0.5)
    up = strided(*experts, rank, outputs, dtype=dtype)
    rescaling = (strided(outputs, scale=0.5), strided(outputs)) if torch.rand(()) < 0.5 else ()
    return LowRank(down, up, 0.3, lora, first_output, *rescaling)


@given(
    tokens=st.integers(1, 60),
    inputs=st.integers(1, 150),
    widths=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    dtype=dtypes,
    seed=seeds,
)
@example(tokens=9, inputs=8, widths=[5, 17000], dtype=torch.float32, seed=0)
def test_low_rank_updates(cpu, tokens, inputs, widths, dtype, seed):
    torch.manual_seed(seed)
    parts = list(zip(widths, accumulate(widths, initial=0), strict=False))
    updates = [random_update(inputs, width, lora, first, dtype) for lora in range(2) for width, first in parts[lora:]]
    x = strided(tokens, inputs, dtype=dtype)
    token_loras = torch.randint(-1, 2, (tokens,))
    actual = strided(tokens, sum(widths), dtype=dtype)
    expected = actual.clone()
    cpu.add_low_rank(actual, x, token_loras, updates)
    REFERENCE.add_low_rank(expected, x, token_loras, updates)
    assert_matches(actual, expected)
    assert_margins_intact(actual)


@pytest.mark.parametrize(("firsts", "message"), [([3], "reaches past"), ([-1], "reaches past"), ([0, 2], "share")])
def test_bad_updates_write_nothing(cpu, firsts, message):
    out = torch.zeros(1, 6)
    updates = [LowRank(torch.ones(2, 8), torch.ones(2, 4), 1.0, 0, first) for first in firsts]
    with pytest.raises(ValueError, match=message):
        cpu.add_low_rank(out, torch.ones(1, 8), torch.tensor([0]), updates)
    assert not out.any()


@given(
    tokens=st.integers(1, 40),
    width=st.integers(1, 90),
    by_row=st.booleans(),
    by_column=st.booleans(),
    dtype=dtypes,
    seed=seeds,
)
def test_replace_rows(cpu, tokens, width, by_row, by_column, dtype, seed):
    def run(kernels):
        rows = torch.randint(-1, 5, (tokens,), dtype=torch.int32) if by_row else None
        columns = torch.randperm(width)[: 1 + width // 3] if by_column else None
        source = strided(5 if by_row else tokens, len(columns) if by_column else width, dtype=dtype)
        out = strided(tokens, width, dtype=dtype)
        kernels.replace_rows(out, source, torch.randint(-1, 2, (tokens,)), 1, rows, columns)
        assert_margins_intact(out)
        return [out]

    assert_like_reference(cpu, seed, run)


@pytest.mark.parametrize(("row", "column", "message"), [(1, 0, "row 1"), (0, 3, "column 3"), (0, -1, "column -1")])
def test_bad_places_write_nothing(cpu, row, column, message):
    out = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=message):
        cpu.replace_rows(out, torch.ones(1, 1), torch.tensor([0, 0]), 0, torch.tensor([0, row]), torch.tensor([column]))
    assert not out.any()


def random_mlp(hidden, width, stored):
    return Expert(*(random_matrix(*shape, stored) for shape in ((width, hidden), (width, hidden), (hidden, width))))


def mlp_updates(hidden, width, dtype, *experts):
    """One LoRA has gate and up as one, another has them apart, and the last has only down."""
    parts = [(0, 0, 2 * width), (1, 0, width), (1, width, width)]
    updates = [random_update(hidden, outputs, lora, first, dtype, *experts) for lora, first, outputs in parts]
    return updates + [random_update(width, hidden, lora, 2 * width, dtype, *experts) for lora in (0, 2)]


@given(
    tokens=st.integers(1, 4) | st.integers(1, 70),
    hidden=st.integers(1, 150),
    width=st.integers(1, 110),
    stored=storages,
    dtype=dtypes,
    seed=seeds,
)
@example(tokens=1100, hidden=20, width=24, stored=torch.bfloat16, dtype=torch.float32, seed=0)
def test_mlps_and_experts(cpu, tokens, hidden, width, stored, dtype, seed):
    """Only the factors have the `dtype`, since in 16 bits the kernels may round between the two halves."""

    def run(kernels):
        x = strided(tokens, hidden, scale=0.5)
        token_loras = torch.randint(-1, 3, (tokens,))
        shared = Mlp(random_mlp(hidden, width + 3, stored))
        shared_updates = mlp_updates(hidden, width + 3, dtype)
        experts = [random_mlp(hidden, width, stored) for _ in range(3)]
        table = kernels.expert_table(experts, torch.tensor([2, -1, 0, 1], dtype=torch.int32))
        routed = (x, torch.rand(tokens, 4).topk(2).indices.int(), torch.rand(tokens, 2), table, SILU, shared)
        dense, sparse, plain_dense, plain_sparse = (strided(tokens, hidden) for _ in range(4))
        kernels.gated_mlp_with_loras(dense, x, shared, token_loras, shared_updates)
        kernels.moe_with_loras(sparse, *routed, token_loras, mlp_updates(hidden, width, dtype, 3), shared_updates)
        if kernels is cpu:
            kernels.gated_mlp(plain_dense, x, shared, None)
            kernels.moe_with_shared(plain_sparse, *routed, MlpWorkspace(None, None))
            for out, plain in ((dense, plain_dense), (sparse, plain_sparse)):
                assert torch.equal(out[token_loras < 0], plain[token_loras < 0])
                assert_margins_intact(out)
        return dense, sparse

    assert_like_reference(cpu, seed, run)


@pytest.mark.parametrize(
    ("update", "message"),
    [((8, 3, 0, 0), "outputs of gate"), ((8, 8, 0, 8), "down has size 8"), ((8, 4, 0, 0, 2), "3 dimensions")],
)
def test_an_update_that_fits_no_projection_is_refused(cpu, update, message):
    updates = [random_update(*update[:4], torch.float32, *update[4:])]
    mlp = Mlp(random_mlp(8, 4, torch.float32))
    with pytest.raises(ValueError, match=message):
        cpu.gated_mlp_with_loras(torch.zeros(1, 8), torch.ones(1, 8), mlp, torch.tensor([0]), updates)
