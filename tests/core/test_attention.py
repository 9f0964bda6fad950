from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.arguments import LatentShape
from atom_core.models.minimax.ops import KeyBlocks, block_attention, block_topk
from atom_core.runtime.cache import FP8
from tests.support.kernels import batches
from tests.support.kernels.tensors import REFERENCE, assert_margins_intact, assert_matches, random_matrix, strided
from tests.support.strategies import dtypes, page_sizes, ragged_requests, seeds, storages

_PLAIN = {
    "kv_heads": 1,
    "widths": (64, 64),
    "page_size": 16,
    "padding": 0,
    "dtype": torch.float32,
    "fp8": False,
    "seed": 1,
}


@given(
    requests=ragged_requests,
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7, 17]),
    widths=st.tuples(st.integers(1, 80), st.integers(1, 80)),
    page_size=page_sizes,
    window=st.none() | st.integers(1, 300),
    padding=st.integers(0, 2),
    dtype=dtypes,
    fp8=st.booleans(),
    seed=seeds,
)
@example(requests=[(1, 4)], group=2, window=None, **_PLAIN)
@example(requests=[(1, 5000)], group=3, window=None, **_PLAIN)
@example(requests=[(300, 0), (1, 700)], group=1, window=None, **_PLAIN)
@example(requests=[(90, 2000)], group=1, window=300, **_PLAIN)
@example(requests=[(2, 600)], group=130, window=None, **_PLAIN)
def test_paged_attention(cpu, requests, kv_heads, group, widths, page_size, window, padding, dtype, fp8, seed):
    def run(kernels):
        torch.manual_seed(seed)
        batch, pages, filled = batches.ragged_batch(requests, page_size, window, padding)
        tokens = len(batch.slots)
        plan = kernels.attention_plan(kv_heads * group, kv_heads, page_size, window)
        plan.update(batch)
        caches = [
            batches.sparse_cache(pages, page_size, kv_heads, width, FP8 if fp8 else dtype, filled) for width in widths
        ]
        for cache in caches:
            kernels.write_cache(cache, strided(tokens, *cache.shape[2:], dtype=dtype), plan)
        queries, out = (strided(tokens, kv_heads * group, width, dtype=dtype) for width in widths)
        sinks = strided(kv_heads * group, dtype=dtype, scale=3) if seed % 2 else None
        soft_cap = 3.0 if seed % 3 == 0 else 0.0
        kernels.attention(out, queries, *caches, plan, 2 * widths[0] ** -0.5, sinks, soft_cap)
        return out, [cache.float() for cache in caches]

    actual, actual_caches = run(cpu)
    expected, expected_caches = run(REFERENCE)
    assert actual.isfinite().all()
    assert_matches(actual, expected)
    assert_margins_intact(actual)
    torch.testing.assert_close(actual_caches, expected_caches, atol=0, rtol=0, equal_nan=True)


def filled_caches(kernels, plan, requests, page_size, heads, widths, dtype, window=None, image_spans=None):
    """Plans a step with one token of padding, and returns its length and a cache for each width."""
    batch, pages, filled = batches.ragged_batch(requests, page_size, window, padding=1)
    plan.update(replace(batch, image_spans=image_spans))
    caches = [batches.sparse_cache(pages, page_size, heads, width, dtype, filled) for width in widths]
    for cache in caches:
        kernels.write_cache(cache, strided(len(batch.slots), *cache.shape[2:], dtype=dtype), plan)
    return len(batch.slots), caches


@given(ragged_requests, st.sampled_from([1, 3, 17]), page_sizes, st.integers(0, 120), st.booleans(), dtypes, seeds)
@example([(200, 500)], 1, 16, 70, False, torch.float32, 0)
@example([(200, 500)], 3, 16, 0, False, torch.float32, 0)
def test_chunks_and_images(cpu, requests, group, page_size, window, chunked, dtype, seed):
    """Without chunks, each request has two images back to back, and some text on either side."""
    starts = accumulate((queries for queries, _ in requests), initial=0)
    cuts = (
        [start + queries * eighth // 8 for eighth in (1, 3, 7)]
        for start, (queries, _) in zip(starts, requests, strict=False)
    )
    spans = [(first, end) for own in cuts for first, end in pairwise(own) if first < end]
    chunked = chunked and window > 0

    def run(kernels):
        torch.manual_seed(seed)
        plan = (kernels.chunked_plan if chunked else kernels.attention_plan)(2 * group, 2, page_size, window or None)
        image_spans = None if chunked or not spans else torch.tensor(spans)
        tokens, caches = filled_caches(kernels, plan, requests, page_size, 2, (24, 16), dtype, window, image_spans)
        queries, out = (strided(tokens, 2 * group, width, dtype=dtype) for width in (24, 16))
        kernels.attention(out, queries, *caches, plan, 0.4)
        return out

    actual = run(cpu)
    assert actual.isfinite().all()
    assert_matches(actual, run(REFERENCE))


@pytest.mark.parametrize("spans", [[[1, 6]], [[2, 9]], [[2, 4], [1, 2]], [[-1, 2]]], ids=str)
def test_an_image_outside_its_request_is_refused(cpu, spans):
    batch, _, _ = batches.ragged_batch([(4, 0), (4, 0)], 16)
    with pytest.raises(ValueError, match="image"):
        cpu.attention_plan(1, 1, 16, None).update(replace(batch, image_spans=torch.tensor(spans)))


@given(
    requests=st.lists(st.tuples(st.integers(0, 3) | st.integers(0, 40), st.integers(0, 200)), max_size=3),
    group=st.sampled_from([1, 3, 16]),
    width=st.sampled_from([5, 16, 40]),
    page_size=page_sizes,
    blocks=st.builds(KeyBlocks, st.sampled_from([1, 7, 128]), st.integers(0, 2)),
    top_k=st.integers(2, 5),
    dtype=dtypes,
    seed=seeds,
)
def test_block_sparse_attention(cpu, requests, group, width, page_size, blocks, top_k, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        plan = kernels.attention_plan(2 * group, 2, page_size, None)
        tokens, (index_keys, *caches) = filled_caches(kernels, plan, requests, page_size, 2, [width] * 3, dtype)
        topk_blocks = torch.empty(tokens, 2, top_k, dtype=torch.int32)
        kernels.custom(block_topk, topk_blocks, strided(tokens, 2, width, dtype=dtype), index_keys, plan, blocks)
        queries, out = (strided(tokens, 2 * group, width, dtype=dtype) for _ in range(2))
        kernels.custom(block_attention, out, queries, *caches, plan, 0.4, topk_blocks, blocks.size)
        return topk_blocks, out

    actual_blocks, actual = run(cpu)
    expected_blocks, expected = run(REFERENCE)
    assert actual_blocks.equal(expected_blocks)
    assert actual.isfinite().all()
    assert_matches(actual, expected)
    assert_margins_intact(actual)


@given(*[st.integers(1, top) for top in (300, 200, 3, 3, 80)], dtypes, seeds)
def test_full_attention(cpu, tokens, keys, kv_heads, group, width, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        out, queries = (strided(tokens, kv_heads * group, width, dtype=dtype) for _ in range(2))
        kernels.full_attention(
            out, queries, *(strided(keys, kv_heads, width, dtype=dtype) for _ in range(2)), width**-0.5
        )
        return out

    actual = run(cpu)
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)


@given(*[st.integers(low, top) for low, top in ((256, 330), (1, 300), (1, 3), (1, 2), (1, 80), (1, 80))], dtypes, seeds)
def test_full_attention_of_many_queries(every_cpu, tokens, keys, kv_heads, group, width, v_width, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        out, queries = (strided(tokens, kv_heads * group, own, dtype=dtype) for own in (v_width, width))
        cached = (strided(keys, kv_heads, own, dtype=dtype) for own in (width, v_width))
        kernels.full_attention(out, queries, *cached, width**-0.5)
        return out

    actual = run(every_cpu)
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_many_queries_in_16_bits_keep_close_and_apart(rounding, bad):
    """One that is not finite spoils only its own result."""
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 301, 2, 41).bfloat16()
    expected, actual = torch.empty(2, 301, 2, 41).bfloat16()
    rounding.full_attention(expected, queries, keys, values, 0.2)
    REFERENCE.full_attention(actual, queries, keys, values, 0.2)
    # A probability errs by at most one unit in its last place, and so does the result.
    assert (expected - actual).abs().max() <= torch.finfo(torch.bfloat16).eps * values.abs().max()
    assert (expected - actual).norm() <= torch.finfo(torch.bfloat16).eps * actual.norm()
    queries[70, 1, 3] = bad
    rounding.full_attention(actual, queries, keys, values, 0.2)
    expected[70, 1] = torch.nan
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


_SMALL = {"page_size": 16, "padding": 1, "stored": torch.bfloat16, "dtype": torch.float32, "fp8": False, "seed": 0}


@given(
    requests=ragged_requests,
    shape=st.builds(
        LatentShape, st.sampled_from([1, 2, 5, 16, 19]), *(st.integers(1, top) for top in (130, 60, 20, 60))
    ),
    page_size=page_sizes,
    padding=st.integers(0, 2),
    stored=storages,
    dtype=dtypes,
    fp8=st.booleans(),
    seed=seeds,
)
# A fresh prompt and a long chunk are expanded, beside absorbed requests of one and of several query tokens.
@example(requests=[(40, 0), (1, 700), (150, 500), (3, 90), (0, 9)], shape=LatentShape(4, 96, 16, 8, 16), **_SMALL)
@example(requests=[(1, 3000)], shape=LatentShape(16, 512, 128, 64, 128), **_SMALL)
@example(requests=[(2, 300)], shape=LatentShape(128, 32, 8, 4, 8), **_SMALL)
@example(requests=[(2100, 30)], shape=LatentShape(1, 64, 5, 2, 7), **_SMALL)
@example(requests=[(300, 4)], shape=LatentShape(3, 4, 40, 2, 40), **_SMALL)
def test_latent_attention(cpu, requests, shape, page_size, padding, stored, dtype, fp8, seed):
    heads, rank, nope, rope, value = shape

    def run(kernels):
        torch.manual_seed(seed)
        batch, pages, filled = batches.ragged_batch(requests, page_size, padding=padding)
        tokens = len(batch.slots)
        plan = kernels.latent_plan(shape, page_size)
        plan.update(batch)
        cache = batches.sparse_cache(pages, page_size, 1, rank + rope, FP8 if fp8 else dtype, filled)
        kernels.write_cache(cache, strided(tokens, 1, rank + rope, dtype=dtype), plan)
        queries, out = (strided(tokens, heads, width, dtype=dtype) for width in (nope + rope, value))
        up = random_matrix(heads * (nope + value), rank, stored)
        kernels.latent_attention(out, queries, cache, up, plan, (nope + rope) ** -0.5)
        return out

    actual = run(cpu)
    assert actual.isfinite().all()
    assert_matches(actual, run(REFERENCE))
    assert_margins_intact(actual)
