import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.core import batches
from tests.core.tensors import REFERENCE, assert_margins_intact, assert_matches, dtypes, seeds, strided

_PLAIN = {"kv_heads": 1, "widths": (64, 64), "page_size": 16, "padding": 0, "dtype": torch.float32, "seed": 0}


@given(
    requests=batches.requests,
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7, 17]),
    widths=st.tuples(st.integers(1, 80), st.integers(1, 80)),
    page_size=batches.page_sizes,
    window=st.none() | st.integers(1, 300),
    padding=st.integers(0, 2),
    dtype=dtypes,
    seed=seeds,
)
@example(requests=[(1, 4)], group=2, window=None, **_PLAIN)
@example(requests=[(1, 5000)], group=3, window=None, **_PLAIN)
@example(requests=[(300, 0), (1, 700)], group=1, window=None, **_PLAIN)
@example(requests=[(90, 2000)], group=1, window=300, **_PLAIN)
@example(requests=[(2, 600)], group=130, window=None, **_PLAIN)
def test_paged_attention(cpu, requests, kv_heads, group, widths, page_size, window, padding, dtype, seed):
    def run(kernels):
        torch.manual_seed(seed)
        batch, pages, filled = batches.ragged_batch(requests, page_size, window, padding)
        tokens = len(batch.slots)
        plan = kernels.attention_plan(kv_heads * group, kv_heads, page_size, window)
        plan.update(batch)
        caches = [batches.sparse_cache(pages, page_size, kv_heads, width, dtype, filled) for width in widths]
        for cache in caches:
            kernels.write_cache(cache, strided(tokens, *cache.shape[2:], dtype=dtype), plan)
        queries, out = (strided(tokens, kv_heads * group, width, dtype=dtype) for width in widths)
        kernels.attention(out, queries, *caches, plan, 2 * widths[0] ** -0.5)
        return out, caches

    (actual, actual_caches), (expected, expected_caches) = run(cpu), run(REFERENCE)
    assert actual.isfinite().all()
    assert_matches(actual, expected)
    assert_margins_intact(actual)
    torch.testing.assert_close(actual_caches, expected_caches, atol=0, rtol=0, equal_nan=True)
