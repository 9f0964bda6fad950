import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.interface import LatentShape
from atom_core.runtime.cache import FP8
from tests.core import batches
from tests.core.strategies import dtypes, page_sizes, ragged_requests, seeds, storages
from tests.core.tensors import REFERENCE, assert_margins_intact, assert_matches, random_matrix, strided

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
