"""Each Triton kernel against its reference, on seeded random shapes. This needs only torch, Triton and pytest."""

import math
import random
from dataclasses import replace

import pytest
import torch

from atom_core.kernels.arguments import Cached, Capacity, DeltaGates, HeadNorms, HyperConnectionWeights, LatentShape
from atom_core.kernels.checked.tuner import REFERENCE
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.moe import GELU_TANH, Activation, Expert, Routing
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher, target_of
from atom_core.kernels.triton.plan import SPARE_EXPANDED_ROWS
from atom_core.runtime.cache import FP8
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import PagedBatch
from tests.support.gpu.steps import DECODE, PREFILL, cached
from tests.support.kernels import batches
from tests.support.kernels.tensors import QUANTIZED_ON_GPUS, random_matrix, strided

STORAGES = [*FLOAT_DTYPES, *QUANTIZED_ON_GPUS]
steps = pytest.mark.parametrize("requests", [DECODE, PREFILL], ids=["decode", "prefill"])


@pytest.fixture(params=FLOAT_DTYPES, ids=lambda dtype: str(dtype)[6:])
def dtype(request):
    return request.param


@pytest.fixture
def compare(device, request):
    """Runs `case(kernels, draw)` on both back ends. `draw` gives seeded whole numbers, for shapes.

    A GPU multiplies 16-bit factors, so `roundings` counts the times that an op rounds on the way. Each may cost half a
    unit in the last place of the largest result.
    """

    def run(case, dtype=torch.float32, roundings=2):
        results = []
        for kernels in (TritonKernels(device, Capacity()), REFERENCE):
            shapes = random.Random(request.node.name)
            torch.manual_seed(shapes.getrandbits(31))
            with device:
                results.append(case(kernels, shapes.randint))
        for actual, expected in zip(*results, strict=True):
            bound = max(2e-5, roundings * torch.finfo(dtype).eps / 2) * float(expected.abs().max())
            torch.testing.assert_close(actual, expected, atol=bound * actual.is_floating_point(), rtol=0)

    return run


def selection(requests, most, ratio=1):
    counts = [(position + 1) // ratio for new, old in requests for position in range(old, old + new)] + [0, 0]
    rows = [torch.randperm(count)[:most].sort().values.tolist() for count in counts]
    return torch.tensor([row + [-1] * (most - len(row)) for row in rows], dtype=torch.int32)


@pytest.mark.parametrize("most", [40, 2600])
def test_row_ops(compare, dtype, most):
    def case(kernels, draw):
        shape = draw(1, 5), draw(1, 3), draw(most // 2, most)
        x, residual, added, normed, layered, gated, opened, capped, turned = (
            strided(*shape, dtype=dtype) for _ in range(9)
        )
        weight = strided(shape[2])
        bias = strided(shape[2], dtype=dtype)
        cos_sin = strided(shape[0], 2, shape[2] // 3)
        kernels.rms_norm(added, x, weight, 1e-2, residual, 0.7)
        kernels.rms_norm(normed[:, 0], normed[:, 0], bias, 1e-5)
        kernels.layer_norm(layered, x, weight, bias, 1e-2)
        kernels.sigmoid_gate(gated, x)
        kernels.sigmoid_gate(opened, x[..., :1])
        kernels.gated_activation(capped, x, capped, replace(GELU_TANH, limit=0.5))
        kernels.rope(turned, cos_sin, interleaved=True)
        kernels.rope(x, cos_sin)
        return x, residual, added, normed, layered, gated, opened, capped, turned

    compare(case, dtype)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("stored", STORAGES, ids=str)
def test_matmuls(compare, dtype, stored, tokens):
    def case(kernels, draw):
        columns = draw(200, 330)
        rows = [draw(1, 140), draw(1, 20)]
        matrices = [random_matrix(count, columns, stored, bias=bool(i)) for i, count in enumerate(rows)]
        out = strided(tokens, sum(rows), dtype=dtype)
        kernels.linear(out, strided(tokens, columns, dtype=dtype), matrices)
        return [out]

    compare(case, dtype, 3)


@pytest.mark.parametrize("stored", [torch.bfloat16, Encoding.FP8, Encoding.UINT4], ids=str)
def test_a_matmul_split_by_its_inputs(compare, stored):
    def case(kernels, draw):
        columns = draw(1200, 1500)
        out = strided(3, 40)
        with_splits = [*kernels.variants(), kernels][0]
        with_splits.linear(out, strided(3, columns), [random_matrix(40, columns, stored, bias=True)])
        assert kernels is REFERENCE or "splits" in kernels.launch._scratch
        return [out]

    compare(case)


def in_fp8_groups(x):
    """As torch rounds each 128 columns."""
    groups = x.float().split(128, dim=1)
    scales = [group.abs().amax(1, keepdim=True) / 448 for group in groups]
    return torch.cat([(one / scale).to(FP8).float() * scale for one, scale in zip(groups, scales, strict=True)], dim=1)


@pytest.mark.parametrize(("tokens", "is_rounded"), [(3, False), (40, True)])
def test_native_fp8(device, tokens, is_rounded):
    target = target_of(device)
    if device.type == "cuda" and not target.has_fp8:
        pytest.skip("this GPU has no FP8")
    kernels = TritonKernels(
        device, Capacity(), Launcher(device, replace(target, has_fp8=True), rounds_activations=True)
    )
    torch.manual_seed(0)
    with device:
        matrices = [random_matrix(70, 300, Encoding.FP8, bias=True, block_widths=[128])]
        x = strided(tokens, 300, dtype=torch.bfloat16)
        x[1, 200] = torch.inf
        actual, expected = torch.empty(2, tokens, 70)
        kernels.linear(actual, x, matrices)
        REFERENCE.linear(expected, in_fp8_groups(x) if is_rounded else x, matrices)
    assert not actual[1].isfinite().any()
    # A device sums FP8 matmuls in 14 bits. The rounding itself costs 3%.
    torch.testing.assert_close(actual[2:], expected[2:], atol=2e-3 * float(expected[2:].abs().max()), rtol=0)


@steps
@pytest.mark.parametrize(
    ("group", "page_size", "window", "most"), [(3, 16, None, 128), (20, 1, 11, 40), (1, 3, 100, 200)]
)
def test_attention(compare, dtype, requests, group, page_size, window, most):
    def case(kernels, draw):
        width = draw(most * 3 // 4, most)
        plan = kernels.attention_plan(2 * group, 2, page_size, window)
        tokens, keys, values = cached(kernels, requests, plan, page_size, 2, width, dtype, window, count=2)
        out, queries = (strided(tokens, 2 * group, width, dtype=dtype) for _ in range(2))
        sinks = strided(2 * group) if window else None
        soft_cap = 2.0 if group == 1 else 0.0
        kernels.attention(out, queries, keys, values, plan, width**-0.5, sinks, soft_cap)
        return [out]

    compare(case, dtype, 3)


@pytest.mark.parametrize("variant", [0, 1, 2])
def test_attention_on_pages_that_hold_whole_blocks(compare, variant):
    def case(kernels, draw):
        plan = kernels.attention_plan(4, 1, 128, None)
        tokens, keys, values = cached(kernels, [(18, 250), (2, 300)], plan, 128, 1, 16, torch.float32, count=2)
        out, queries = (strided(tokens, 4, 16) for _ in range(2))
        with_tiles = [kernels, *(kernels.variants() or [kernels] * 2)][variant]
        with_tiles.attention(out, queries, keys, values, plan, 0.25)
        return [out]

    compare(case)


@pytest.mark.parametrize(
    ("has_norms", "rotated", "interleaved"),
    [(True, 1, False), (False, 0.5, True), (True, 0.5, False), (True, 0, False)],
)
def test_rope_and_cache(compare, dtype, has_norms, rotated, interleaved):
    def case(kernels, draw):
        width = 2 * draw(40, 130)
        plan = kernels.attention_plan(10, 5, 3, None)
        batch, pages, _ = batches.ragged_batch([(1, 0), (2, 4)], 3, None, padding=1)
        plan.update(batch)
        heads = strided(4, 20, width, dtype=dtype).tensor_split([10, 15], dim=1)
        caches = [strided(pages, 3, 5, width, dtype=dtype) for _ in range(2)]
        norms = HeadNorms(strided(width), strided(width, dtype=dtype), 1e-2) if has_norms else None
        cos_sin = strided(4, 2, int(width * rotated) // 2) if rotated else None
        kernels.rope_and_cache(*heads, norms, cos_sin, interleaved, *caches, plan)
        return *heads, *caches

    compare(case, dtype, 3)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_and_cache_latents(compare, dtype, interleaved):
    def case(kernels, draw):
        shape = heads, rank, nope, rope, _ = LatentShape(draw(1, 40), draw(30, 70), 8, 2 * draw(2, 40), 8)
        plan = kernels.latent_plan(shape, 3)
        batch, pages, _ = batches.ragged_batch([(1, 0), (2, 4)], 3, None, padding=1)
        plan.update(batch)
        queries = strided(4, heads, nope + rope, dtype=dtype)
        rows = strided(4, 1, rank + rope, dtype=dtype)
        cache = strided(pages, 3, 1, rank + rope, dtype=dtype)
        cos_sin = strided(4, 2, rope // 2)
        kernels.rope_and_cache_latents(
            queries[..., nope:], rows, strided(rank), 1e-2, cos_sin, interleaved, cache, plan
        )
        return queries, cache

    compare(case, dtype)


def test_full_attention(compare, dtype):
    def case(kernels, draw):
        width = draw(8, 80)
        tokens = draw(65, 90)
        seen = draw(1, 150)
        out, queries = (strided(tokens, 4, width, dtype=dtype) for _ in range(2))
        kernels.full_attention(out, queries, *(strided(seen, 2, width, dtype=dtype) for _ in range(2)), 0.2)
        return [out]

    compare(case, dtype, 3)


@steps
@pytest.mark.parametrize(("index_topk", "stored"), [(0, Encoding.FP8), (70, None)])
def test_latent_attention(compare, dtype, requests, index_topk, stored):
    def case(kernels, draw):
        shape = heads, rank, nope, rope, value = LatentShape(
            draw(1, 18), draw(30, 70), draw(8, 40), draw(2, 20), draw(8, 30)
        )
        plan = kernels.latent_plan(shape, 5, index_topk)
        tokens, cache = cached(kernels, requests, plan, 5, 1, rank + rope, dtype)
        up = random_matrix(heads * (nope + value), rank, stored or dtype)
        out = strided(tokens, heads, value, dtype=dtype)
        topk_indices = selection(requests, index_topk) if index_topk else None
        kernels.latent_attention(
            out, strided(tokens, heads, nope + rope, dtype=dtype), cache, up, plan, 0.1, topk_indices
        )
        return [out]

    compare(case, dtype, 6)


@pytest.mark.parametrize(
    ("room", "absorbed"), [(1000, [0, 1, 0, 1, 0]), (250, [0, 1, 0, 1, 1]), (150, [0, 1, 1, 1, 0])]
)
def test_prompts_are_expanded_while_there_is_room(compare, monkeypatch, room, absorbed):
    requests = [(70, 0), (1, 80), (33, 130), (9, 20), (20, 0)]
    shape = LatentShape(num_heads=2, kv_lora_rank=40, qk_nope_head_dim=20, qk_rope_head_dim=6, v_head_dim=14)
    monkeypatch.setattr("atom_core.kernels.triton.plan._EXPANDED_CHANNELS", (room + SPARE_EXPANDED_ROWS) * 2 * 40)

    def case(kernels, draw):
        plan = kernels.latent_plan(shape, 16)
        tokens, cache = cached(kernels, requests, plan, 16, 1, 46, torch.float32)
        out = strided(tokens, 2, 14)
        kernels.latent_attention(out, strided(tokens, 2, 26), cache, random_matrix(68, 40, Encoding.INT8), plan, 0.2)
        if kernels is not REFERENCE:
            assert plan.expansion.is_absorbed[[0, 70, 71, 104, 113]].tolist() == absorbed
        return [out]

    compare(case)


@pytest.mark.parametrize(("requests", "most", "ratio"), [(PREFILL, 9, 4), (DECODE, 50, 1), ([(1, 2500)], 2100, 1)])
def test_indexer_topk(compare, dtype, requests, most, ratio):
    """In whole numbers, so that sums are exact, and ties are many."""

    def case(kernels, draw):
        heads = draw(1, 20)
        width = draw(1, 20)
        plan = kernels.attention_plan(1, 1, 64, None)
        tokens, keys = cached(kernels, requests, plan, 64, 1, width, dtype, ratio=ratio)
        topk_indices = torch.zeros(tokens, most, dtype=torch.int32)
        queries = strided(tokens, heads, width, dtype=dtype).round_()
        weights = strided(tokens, heads).round_()
        kernels.indexer_topk(topk_indices, queries, weights, Cached(keys.round_(), plan))
        return [topk_indices]

    compare(case)


@pytest.mark.parametrize(("ratio", "index_topk"), [(0, 0), (8, 0), (4, 6)])
def test_shared_keys_and_pooling(compare, dtype, ratio, index_topk):
    def case(kernels, draw):
        heads = draw(1, 20)
        width = draw(8, 40)
        pooled_blocks = 1 + bool(index_topk)
        near, far = (kernels.attention_plan(1, 1, size, window) for size, window in ((3, 11), (16, None)))
        tokens, recent, gates = cached(kernels, PREFILL, near, 3, 1, pooled_blocks * width, dtype, 11, count=2)
        compressed = Cached(cached(kernels, PREFILL, far, 16, 1, width, dtype, ratio=ratio)[1], far) if ratio else None
        out, queries = (strided(tokens, heads, width, dtype=dtype) for _ in range(2))
        topk_indices = selection(PREFILL, index_topk, ratio) if index_topk else None
        kernels.shared_key_attention(
            out, queries, Cached(recent[..., :width], near), 9, compressed, topk_indices, 0.2, strided(heads)
        )
        pooled = strided(tokens, width, dtype=dtype)
        kernels.compress_tokens(pooled, Cached(recent, near), gates, strided(ratio or 3, pooled_blocks * width))
        return out, pooled

    compare(case, dtype, 3)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(),
        Routing("softmax", False, 2.5, 4, 2),
        Routing("sigmoid", True, 2.5, 3, 2, 2),
        Routing("sqrtsoftplus"),
        Routing("sqrtsoftplus", preset=True),
    ],
)
def test_routing(compare, routing):
    def case(kernels, draw):
        experts = 12 * draw(1, 9)
        tokens = draw(1, 9)
        ids = torch.randint(experts, (tokens, 5), dtype=torch.int32)
        weights = torch.empty(tokens, 5)
        bias = None if routing.scoring == "softmax" else strided(experts)
        kernels.route(ids, weights, strided(tokens, experts, scale=4).round_(), bias, routing)
        return ids, weights

    compare(case)


@pytest.mark.parametrize(
    ("stored", "tokens"), [(None, 3), (None, 90), *((encoding, 9) for encoding in QUANTIZED_ON_GPUS)]
)
def test_moe(compare, dtype, stored, tokens):
    def case(kernels, draw):
        hidden = draw(33, 150)
        width = draw(10, 70)
        ups, downs = (
            random_matrix(8 * rows, columns, stored or dtype, True)
            for rows, columns in ((width, hidden), (hidden, width))
        )
        experts = [
            Expert(
                *(
                    whole.rows(i * size, (i + 1) * size)
                    for whole, size, i in ((ups, width, e), (ups, width, e + 4), (downs, hidden, e))
                )
            )
            for e in range(3)
        ]
        table = kernels.expert_table(experts, torch.tensor([2, -1, 0, 1, -1]))
        out, x, shared = (strided(tokens, hidden, dtype=dtype) for _ in range(3))
        weights, ids = torch.rand(tokens, 5).topk(2)
        activation = Activation(1.702, 1.5, 1.0) if tokens == 9 else Activation(limit=math.inf)
        kernels.moe(out, x, ids.int(), weights, table, activation, shared if tokens > 3 else None)
        return [out]

    compare(case, dtype, 6)


@pytest.mark.parametrize("lengths", [[1, 1, 1, 2], [19, 2, 70, 32]])
def test_delta_net(compare, dtype, lengths):
    """A new request in a slot full of NaN, one that goes on in place, one that moves, and one that keeps no state."""

    def case(kernels, draw):
        k_head_dim = draw(4, 40)
        width = draw(4, 40)
        kernel_size = draw(2, 5)
        tokens = sum(lengths)
        slots = [(-1, 0), (1, 1), (2, 3), (2, -1)]
        segments = torch.tensor([[sum(lengths[:i]), length, *slots[i]] for i, length in enumerate(lengths)] + [[0] * 4])
        conv_state = strided(4, kernel_size - 1, 2, width)
        recurrent_state = strided(4, 4, k_head_dim, width)
        conv_state[0] = recurrent_state[0] = torch.nan
        x = strided(tokens, 2, width, dtype=dtype)
        out = strided(tokens, 4, width, dtype=dtype)
        kernels.causal_conv(x, strided(kernel_size, 2, width, dtype=dtype), conv_state, segments)
        queries, keys = (strided(tokens, 2, k_head_dim, dtype=dtype) for _ in range(2))
        gates = DeltaGates(*(strided(tokens, 2, 2, dtype=dtype) for _ in range(2)), strided(4) - 2, strided(4))
        kernels.delta_rule(
            out, queries, keys, strided(tokens, 2, 2, width, dtype=dtype), gates, recurrent_state, segments
        )
        return x, conv_state, out, recurrent_state

    compare(case, dtype)


@pytest.mark.parametrize("page_size", [4, ONE_PAGE])
def test_the_plan_of_a_state(compare, page_size):
    def case(kernels, draw):
        plan = kernels.state_plan(1500, page_size, torch.get_default_device())
        for num_requests in (1300, 40):
            query_lens = torch.randint(3, (num_requests,))
            context_lens = (query_lens + torch.randint(9, (num_requests,))) * (torch.rand(num_requests) < 0.9)
            query_starts = torch.cat([query_lens.new_zeros(1), query_lens.cumsum(0)])
            plan.update(PagedBatch(query_starts, context_lens, torch.randint(99, (3, num_requests)).T, query_lens))
        return [plan.segments * (plan.segments[:, 1:2] > 0)]

    compare(case)


@pytest.mark.parametrize("time_step", [-20, 50, math.inf])
def test_a_chunk_of_one_key_repeated(compare, time_step):
    """With no decay this is the hardest system to solve. A steep decay must not swamp the slight ones after it."""

    def case(kernels, draw):
        keys = strided(1, 1, 16).repeat(40, 1, 1)
        time_steps = torch.full((40, 1, 1), -6.0)
        time_steps[:20] = time_step
        gates = DeltaGates(torch.full((40, 1, 1), 9.0), time_steps, torch.full((1,), 2.0), torch.zeros(1))
        out = strided(40, 1, 8)
        state = strided(1, 1, 16, 8)
        kernels.delta_rule(out, keys, keys, strided(40, 1, 1, 8), gates, state, torch.tensor([[0, 40, 0, 0]]))
        return out, state

    compare(case)


@pytest.mark.parametrize("hc_mult", [3, 4])
def test_hyper_connections(compare, dtype, hc_mult):
    def case(kernels, draw):
        width = draw(8, 1500)
        count = hc_mult * (hc_mult + 2)
        residual = strided(3, hc_mult, width, dtype=dtype)
        mixing = strided(3, hc_mult * (hc_mult + 1))
        out, last, update = (strided(3, width, dtype=dtype) for _ in range(3))
        kernels.hc_pre(
            out, mixing, residual, strided(3, count), HyperConnectionWeights(strided(count), strided(3), 1e-3, 1e-4, 5)
        )
        kernels.hc_pre(
            last,
            None,
            residual,
            strided(3, hc_mult),
            HyperConnectionWeights(strided(hc_mult), strided(1), 1e-3, 1e-4, 5),
        )
        kernels.hc_post(residual, update, mixing)
        return out, last, mixing, residual

    compare(case, dtype)
