"""The ops of sparse attention, compressors, hyper-connections and the delta net, against their references."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.arguments import Cached, DeltaGates, HyperConnectionWeights, LatentShape
from atom_core.kernels.moe import GELU_TANH, Routing
from atom_core.models.kimi_linear.ops import mix_residuals
from tests.support.kernels import batches
from tests.support.kernels.tensors import assert_like_reference, random_matrix, strided
from tests.support.strategies import dtypes, seeds

requests = st.lists(st.tuples(st.integers(0, 3) | st.integers(0, 40), st.integers(0, 200)), max_size=3)


def cached(kernels, requests, width, dtype, ratio=1, window=None, plan=None):
    """Every row that no token may read holds NaN."""
    batch, pages, filled = batches.ragged_batch(requests, 3 * ratio, window, padding=1)
    plan = plan or kernels.attention_plan(1, 1, 3 * ratio, window)
    plan.update(batch)
    rows = batches.sparse_cache(pages, 3, 1, width, dtype, filled[(filled + 1) % ratio == 0] // ratio)
    kernels.write_cache(rows, strided(len(batch.slots), 1, width, dtype=dtype), plan)
    return Cached(rows, plan), len(batch.slots)


def selection(requests, most, ratio=1):
    counts = [(position + 1) // ratio for new, old in requests for position in range(old, old + new)] + [0]
    rows = [torch.randperm(count)[:most].sort().values.tolist() for count in counts]
    return torch.tensor([row + [-1] * (most - len(row)) for row in rows], dtype=torch.int32)


@given(requests, st.integers(1, 70), st.integers(1, 40), st.integers(1, 50), st.sampled_from([1, 4]), seeds)
@example([(1, 2500)], 8, 16, 100, 1, 0)
def test_indexer_topk(cpu, requests, heads, width, most, ratio, seed):
    """In whole numbers, so that sums are exact, and ties are many."""

    def run(kernels):
        keys, tokens = cached(kernels, requests, width, torch.bfloat16, ratio)
        keys.rows.round_()
        selected = torch.empty(tokens, most, dtype=torch.int32)
        kernels.indexer_topk(selected, strided(tokens, heads, width).round_(), strided(tokens, heads).round_(), keys)
        return [selected.float()]

    assert_like_reference(cpu, seed, run)


@given(requests, st.sampled_from([1, 5, 19]), st.integers(1, 70), dtypes, seeds)
@example([(300, 4), (1, 9)], 2, 20, torch.float32, 0)
def test_sparse_latent_attention(cpu, requests, heads, most, dtype, seed):
    def run(kernels):
        plan = kernels.latent_plan(LatentShape(heads, 40, 9, 4, 11), 3, most)
        (rows, _), tokens = cached(kernels, requests, 44, dtype, plan=plan)
        out = strided(tokens, heads, 11, dtype=dtype)
        up = random_matrix(heads * 20, 40, dtype)
        kernels.latent_attention(
            out, strided(tokens, heads, 13, dtype=dtype), rows, up, plan, 0.3, selection(requests, most)
        )
        return [out]

    assert_like_reference(cpu, seed, run)


@given(requests, st.sampled_from([1, 6, 40]), st.integers(1, 60), st.integers(1, 60), st.integers(0, 2), dtypes, seeds)
def test_shared_key_attention(cpu, requests, heads, width, window, kind, dtype, seed):
    def run(kernels):
        recent, tokens = cached(kernels, requests, width, dtype, window=window)
        older, _ = cached(kernels, requests, width, dtype, 4)
        out, queries = (strided(tokens, heads, width, dtype=dtype) for _ in range(2))
        selected = selection(requests, 7, 4) if kind == 2 else None
        kernels.shared_key_attention(
            out, queries, recent, window, older if kind else None, selected, width**-0.5, strided(heads)
        )
        return [out]

    assert_like_reference(cpu, seed, run)


@given(requests, st.integers(1, 40), st.integers(1, 9), st.integers(1, 2), dtypes, seeds)
def test_pool_runs(cpu, requests, width, ratio, runs, dtype, seed):
    def run(kernels):
        (rows, plan), tokens = cached(kernels, requests, 2 * runs * width, dtype, window=runs * ratio)
        out = strided(tokens, width, dtype=dtype)
        values, gates = rows.chunk(2, -1)
        kernels.compress_tokens(out, Cached(values, plan), gates, strided(ratio, runs * width))
        return [out]

    assert_like_reference(cpu, seed, run)


@given(st.integers(0, 9), st.integers(1, 5), st.integers(1, 70), st.integers(1, 20), dtypes, seeds)
def test_streams(cpu, tokens, n, width, rounds, dtype, seed):
    def run(kernels):
        streams = strided(tokens, n, width, dtype=dtype)
        mixing = strided(tokens, n * (n + 1))
        out, head = (strided(tokens, width, dtype=dtype) for _ in range(2))
        for target, mix, count, scales in ((out, mixing, n * (n + 2), 3), (head, None, n, 1)):
            kernels.hc_pre(
                target,
                mix,
                streams,
                strided(tokens, count),
                HyperConnectionWeights(strided(count), strided(scales), 1e-2, 1e-3, rounds),
            )
        kernels.hc_post(streams, strided(tokens, width, dtype=dtype), mixing)
        return out, head, mixing, streams

    assert_like_reference(cpu, seed, run)


@given(
    st.lists(st.integers(1, 2) | st.integers(1, 70), min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(1, 40),
    st.integers(1, 90),
    st.integers(1, 4),
    dtypes,
    seeds,
)
@example([1, 1, 1], 2, 9, 80, 4, torch.float32, 0)
def test_delta_net(cpu, lengths, group, depth, width, taps, dtype, seed):
    """The first request is new, in a slot full of NaN. The second goes on in place, and the third moves.

    The last keeps no state.
    """
    lengths = [*lengths, min(lengths[0], 32)]

    def run(kernels):
        tokens = sum(lengths)
        slots = [*[(-1, 0), (1, 1), (2, 3)][: len(lengths) - 1], (2, -1)]
        runs = torch.tensor([[sum(lengths[:i]), length, *slots[i]] for i, length in enumerate(lengths)] + [[0] * 4])
        history = strided(4, taps - 1, 2, width)
        memory = strided(4, 2 * group, depth, width)
        history[0] = memory[0] = torch.nan
        x = strided(tokens, 2, width, dtype=dtype)
        out = strided(tokens, 2 * group, width, dtype=dtype)
        kernels.causal_conv(x, strided(taps, 2, width, dtype=dtype), history, runs)
        queries, keys = (strided(tokens, 2, depth, dtype=dtype) for _ in range(2))
        gates = DeltaGates(
            *(strided(tokens, 2, group, dtype=dtype) for _ in range(2)), strided(2 * group) - 2, strided(2 * group)
        )
        kernels.delta_rule(out, queries, keys, strided(tokens, 2, group, width, dtype=dtype), gates, memory, runs)
        return x, history, out, memory

    assert_like_reference(cpu, seed, run)


@given(st.integers(0, 5), st.integers(1, 3), st.integers(1, 1100), dtypes, seeds)
def test_layer_norm_and_gates(cpu, tokens, heads, width, dtype, seed):
    def run(kernels):
        normed, x, gated, opened, capped = (strided(tokens, heads, width, dtype=dtype) for _ in range(5))
        kernels.layer_norm(normed, x, strided(width), strided(width, dtype=dtype), 1e-2)
        kernels.sigmoid_gate(gated, x)
        kernels.sigmoid_gate(opened, x[..., :1])
        kernels.gated_activation(capped, x, capped, replace(GELU_TANH, limit=0.5))
        return normed, gated, opened, capped

    assert_like_reference(cpu, seed, run)


@given(st.integers(3, 70), st.booleans(), seeds)
def test_routing_by_the_root_of_softplus(cpu, experts, preset, seed):
    def run(kernels):
        ids = torch.randint(experts, (4, 3), dtype=torch.int32)
        weights = torch.empty(4, 3)
        kernels.route(
            ids, weights, strided(4, experts, scale=9), strided(experts), Routing("sqrtsoftplus", preset=preset)
        )
        return ids.float(), weights

    assert_like_reference(cpu, seed, run)


def test_rows_and_slots_out_of_reach_are_refused(cpu):
    recent, _ = cached(cpu, [(1, 5)], 4, torch.float32)
    x = torch.ones(2, 1, 4)
    with pytest.raises(ValueError, match="selects row 6"):
        cpu.shared_key_attention(x, x, recent, 1, recent, torch.full((2, 1), 6), 1.0, None)
    for run, message in (([0, 3, -1, 0], "leaves the step"), ([0, 1, 0, 2], "there are 2")):
        with pytest.raises(ValueError, match=message):
            cpu.causal_conv(x, torch.ones(2, 1, 4), torch.zeros(2, 1, 1, 4), torch.tensor([run]))


@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 300), dtypes, seeds)
def test_mix_residuals(cpu, tokens, count, width, dtype, seed):
    def run(kernels):
        out = strided(tokens, width, dtype=dtype)
        kernels.custom(
            mix_residuals, out, strided(tokens, count, width, dtype=dtype), strided(width, scale=width**-0.5), 1e-5
        )
        return [out]

    assert_like_reference(cpu, seed, run)


@given(st.integers(0, 9), st.integers(1, 2500), st.booleans(), dtypes, seeds)
def test_multiply(cpu, tokens, width, one_factor, dtype, seed):
    def run(kernels):
        x = strided(tokens, width, dtype=dtype)
        kernels.multiply(x, strided(tokens, 1 if one_factor else width))
        return [x]

    assert_like_reference(cpu, seed, run)


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 80), st.sampled_from([0.0, -5.0]), dtypes, seeds)
def test_delta_rule_with_a_decay_for_each_channel(cpu, tokens, k_head_dim, v_head_dim, min_log_decay, dtype, seed):
    def run(kernels):
        out = strided(tokens + 1, 3, v_head_dim, dtype=dtype)
        queries, keys, time_steps = (strided(tokens + 1, 3, k_head_dim, dtype=dtype) for _ in range(3))
        values = strided(tokens + 1, 3, 1, v_head_dim, dtype=dtype)
        betas = strided(tokens + 1, 3, 1, dtype=dtype)
        gates = DeltaGates(betas, time_steps, strided(3), strided(3, k_head_dim), min_log_decay)
        state = torch.randn(3, 3, k_head_dim, v_head_dim)
        prompt_and_decode = torch.tensor([[0, tokens, -1, 0], [tokens, 1, 1, 2]])
        kernels.delta_rule(out, queries, keys, values, gates, state, prompt_and_decode)
        return out, state

    assert_like_reference(cpu, seed, run)
