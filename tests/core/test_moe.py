"""Routing and fused experts against their torch references, on every instruction set."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.moe import GELU_TANH, SILU, Activation, Expert, Mlp, MlpWorkspace, Routing
from tests.support.kernels.tensors import REFERENCE, assert_margins_intact, assert_matches, random_matrix, strided
from tests.support.strategies import dtypes, seeds, storages


def route(kernels, logits, bias, routing, chosen):
    ids = torch.empty(len(logits), chosen, dtype=torch.int32)
    weights = torch.empty(len(logits), chosen)
    kernels.route(ids, weights, logits, bias, routing)
    return ids, weights


@given(
    tokens=st.integers(0, 9), groups=st.integers(1, 5), size=st.integers(1, 20), biased=st.booleans(), data=st.data()
)
def test_route(cpu, tokens, groups, size, biased, data):
    torch.manual_seed(data.draw(seeds))
    topk_groups = data.draw(st.integers(1, groups))
    scoring = data.draw(st.sampled_from(["softmax", "sigmoid"]))
    renormalize = data.draw(st.booleans())
    routing = Routing(scoring, renormalize, 2.5, groups, topk_groups, data.draw(st.integers(1, 2)))
    chosen = data.draw(st.integers(1, min(8, topk_groups * size)))
    arguments = strided(tokens, groups * size), strided(groups * size, scale=0.3) if biased else None, routing, chosen
    torch.testing.assert_close(route(cpu, *arguments), route(REFERENCE, *arguments))


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_degenerate_scores_still_choose_distinct_experts(cpu, scoring, value):
    ids, _ = route(
        cpu, torch.full((1, 12), value), None, Routing(scoring, num_groups=4, topk_groups=2, best_per_group=2), 5
    )
    assert ids.tolist() == [[0, 1, 2, 3, 4]]


def random_experts(count, hidden, width, stored=torch.float32, bias=False):
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    return [Expert(*(random_matrix(*shape, stored, bias) for shape in shapes)) for _ in range(count)]


_PLAIN = {"gpt_oss": False, "shared": True, "stored": torch.bfloat16, "dtype": torch.float32, "seed": 0}


@given(
    tokens=st.integers(0, 4) | st.integers(0, 70),
    hidden=st.integers(1, 150),
    width=st.integers(1, 110),
    local=st.lists(st.booleans(), min_size=1, max_size=9),
    chosen=st.integers(1, 4),
    gpt_oss=st.booleans(),
    shared=st.booleans(),
    stored=storages,
    dtype=dtypes,
    seed=seeds,
)
@example(tokens=700, hidden=50, width=70, local=[True] * 5, chosen=2, **_PLAIN)
@example(tokens=5, hidden=9, width=9, local=[False] * 3, chosen=2, **_PLAIN)
@example(tokens=1100, hidden=4000, width=3, local=[True, False, True], chosen=8, **_PLAIN)
def test_experts(cpu, tokens, hidden, width, local, chosen, gpt_oss, shared, stored, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        expert_map = torch.full((len(local),), -1)
        expert_map[torch.tensor(local)] = torch.randperm(sum(local))
        table = kernels.expert_table(random_experts(sum(local), hidden, width, stored, gpt_oss), expert_map)
        # Very uneven, so that some experts get most tokens and others none.
        ids = (torch.rand(tokens, chosen) ** 4 * len(local)).int()
        x, out, addend = (strided(tokens, hidden, dtype=dtype) for _ in range(3))
        activation = Activation(1.702, 0.8, 1.0) if gpt_oss else Activation()
        kernels.moe(out, x, ids, torch.rand(tokens, chosen) / chosen, table, activation, addend if shared else None)
        return out

    actual = run(cpu)
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)


@given(
    tokens=st.integers(0, 4) | st.integers(0, 70),
    hidden=st.integers(1, 150),
    width=st.integers(1, 210),
    num_routed=st.integers(0, 3),
    limit=st.sampled_from([0.8, math.inf]),
    stored=storages,
    seed=seeds,
)
@example(tokens=700, hidden=50, width=70, num_routed=0, limit=math.inf, stored=torch.bfloat16, seed=0)
@example(tokens=700, hidden=50, width=70, num_routed=2, limit=math.inf, stored=torch.bfloat16, seed=0)
def test_a_dense_mlp_alone_and_beside_experts(every_cpu, tokens, hidden, width, num_routed, limit, stored, seed):
    def run(kernels):
        torch.manual_seed(seed)
        mlp = Mlp(
            *random_experts(1, hidden, width, stored, bias=True), replace(GELU_TANH if seed % 2 else SILU, limit=limit)
        )
        x, out = (strided(tokens, hidden) for _ in range(2))
        workspace = MlpWorkspace(torch.empty(tokens, 2 * width), torch.empty(tokens, hidden))
        if num_routed:
            table = kernels.expert_table(random_experts(num_routed, hidden, 24, stored), torch.arange(num_routed))
            ids = torch.randint(num_routed, (tokens, 2), dtype=torch.int32)
            kernels.moe_with_shared(out, x, ids, torch.rand(tokens, 2) / 2, table, Activation(), mlp, workspace)
        else:
            kernels.gated_mlp(out, x, mlp, workspace.gate_up)
        return out

    actual = run(every_cpu)
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)


@given(stored=st.lists(storages, min_size=2, max_size=4), tokens=st.integers(1, 30), seed=seeds)
def test_experts_that_are_stored_in_different_ways(cpu, stored, tokens, seed):
    def run(kernels):
        torch.manual_seed(seed)
        experts = [expert for storage in stored for expert in random_experts(1, 64, 96, storage)]
        table = kernels.expert_table(experts, torch.arange(len(stored)))
        ids = torch.randint(len(stored), (tokens, 2), dtype=torch.int32)
        x, out = (strided(tokens, 64) for _ in range(2))
        kernels.moe(out, x, ids, torch.rand(tokens, 2) / 2, table, Activation())
        return out

    assert_matches(run(cpu), run(REFERENCE))


@pytest.mark.parametrize("expert", [-1, 2])
def test_bad_expert_id(cpu, expert):
    table = cpu.expert_table(random_experts(2, 8, 8), torch.arange(2))
    out = torch.zeros(2, 8)
    with pytest.raises(ValueError, match=f"expert id {expert} is not one of the 2"):
        cpu.moe(out, torch.ones(2, 8), torch.tensor([[0], [expert]]), torch.ones(2, 1), table, Activation())
    assert not out.any()


def test_bad_expert_table(cpu):
    with pytest.raises(ValueError, match="local expert 2 of 2"):
        cpu.expert_table(random_experts(2, 8, 8), torch.tensor([0, 2]))
    with pytest.raises(ValueError, match="gate has size 9"):
        cpu.expert_table(random_experts(1, 8, 8) + random_experts(1, 8, 9), torch.arange(2))
