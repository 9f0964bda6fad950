"""Steps of decode and of prefill, and caches that hold their rows."""

from tests.support.kernels import batches
from tests.support.kernels.tensors import strided

DECODE = [(1, 0), (0, 9), (1, 290), (2, 70)]
PREFILL = [(14, 0), (1, 140), (0, 0), (5, 67), (3, 62)]


def cached(kernels, requests, plan, page_size, heads, width, dtype, window=None, ratio=1, count=1):
    """Caches that hold this step's rows. Every row that no token may read holds NaN."""
    batch, pages, filled = batches.ragged_batch(requests, page_size, window, padding=2)
    plan.update(batch)
    held = filled[(filled + 1) % ratio == 0] // ratio
    caches = [batches.sparse_cache(pages, page_size // ratio, heads, width, dtype, held) for _ in range(count)]
    for cache in caches:
        kernels.write_cache(cache, strided(len(batch.slots), heads, width, dtype=dtype), plan)
    return len(batch.slots), *caches
