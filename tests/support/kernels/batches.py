"""Ragged batches over caches whose unused slots hold NaN."""

from itertools import accumulate

import torch

from atom_core.runtime.step import PagedBatch


def ragged_batch(requests, page_size, window=None, padding=0):
    """Returns the batch, the number of pages, and the slots that earlier steps would have filled."""
    counts = [-(-(queries + cached) // page_size) for queries, cached in requests]
    free = torch.randperm(sum(counts) + 2).tolist()
    table = torch.full((len(requests), max(counts, default=0) + 1), -1, dtype=torch.int32)
    slots = []
    filled = []
    for row, (queries, cached) in enumerate(requests):
        oldest = max(0, cached - window + 1) if window else 0
        for position in range(oldest, cached + queries):
            if table[row, position // page_size] < 0:
                table[row, position // page_size] = free.pop()
            (filled if position < cached else slots).append(
                int(table[row, position // page_size]) * page_size + position % page_size
            )
    batch = PagedBatch(
        query_starts=torch.tensor([0, *accumulate(queries for queries, _ in requests)], dtype=torch.int32),
        context_lens=torch.tensor([sum(request) for request in requests], dtype=torch.int32),
        page_table=table,
        slots=torch.tensor(slots + [-1] * padding, dtype=torch.int64),
    )
    return batch, sum(counts) + 2, torch.tensor(filled, dtype=torch.int64)


def sparse_cache(pages, page_size, heads, width, dtype, filled):
    cache = torch.full((pages, heads, page_size, width + 1), torch.nan, dtype=dtype).transpose(1, 2)[..., :width]
    cache[filled // page_size, filled % page_size] = torch.randn(len(filled), heads, width).to(dtype)
    return cache
