"""Attention with all its scores in memory, and a plan that holds Python lists."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.runtime.cache import FP8
from atom_core.runtime.step import CachePlan, PagedBatch


@dataclass(frozen=True)
class Request:
    """One request's tokens in the step, and the cached tokens that any of them sees."""

    tokens: slice
    pages: Tensor
    """[num_keys], as is `rows_in_page`."""
    rows_in_page: Tensor
    visible: Tensor
    """[num_queries, num_keys]"""

    def read(self, cache: Tensor) -> Tensor:
        """[num_keys, num_kv_heads, head_dim] in float32."""
        return cache[self.pages, self.rows_in_page].float()


class Token(NamedTuple):
    """A token of the step that is not padding."""

    position: int
    pages: Tensor
    """Its request's row of the page table."""


def nan_unless_finite(scores: Tensor) -> Tensor:
    """Turn each infinity into NaN. A softmax or a ReLU would turn minus infinity into a plausible 0."""
    return scores.where(scores.isfinite(), torch.nan)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """Grouped-query attention under the mask `visible` [num_queries, num_keys], in float32.

    `queries` and the result are [num_queries, num_heads, dim]. `keys` and `values` are [num_keys, num_kv_heads, dim].
    `bias` [num_heads, num_queries, num_keys] joins the scaled scores.
    """
    num_keys, num_kv_heads, _ = keys.shape
    grouped_queries = queries.float().unflatten(1, (num_kv_heads, -1))
    group_size = grouped_queries.shape[2]
    scores = torch.einsum("qhgd,khd->hgqk", grouped_queries, keys.float()) * scale
    scores = nan_unless_finite(scores if bias is None else scores + bias.reshape(scores.shape))
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()

    # A masked key has a prob of 0, but 0 times NaN is NaN. So a value that is not finite moves into its score.
    channel_is_finite = values.isfinite()
    value_is_finite = channel_is_finite.all(-1).T[:, None, None]
    scores = scores.where(value_is_finite, torch.nan)
    values = values.float().where(channel_is_finite, 0)

    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        sink_scores = sinks.float().view(num_kv_heads, group_size, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    probs = scores.softmax(-1)[..., :num_keys]
    return torch.einsum("hgqk,khd->qhgd", probs, values).flatten(1, 2)


class ReferencePlan(CachePlan):
    """The step by request, for dense attention, and by token, for the sparse ops. Updating it reads the device."""

    def __init__(self, page_size: int, window: int | None, chunked: bool = False) -> None:
        self._page_size = page_size
        self._window = window
        self._chunked = chunked
        self._slots = torch.empty(0, dtype=torch.int64)
        self.requests: list[Request] = []
        self.tokens: list[Token] = []

    def update(self, batch: PagedBatch) -> None:
        self._slots = batch.slots.clone()
        self.requests = []
        self.tokens = []
        leads = torch.zeros_like(batch.slots)  # how many later tokens each one sees
        for start, end in () if batch.image_spans is None or self.stays_causal else batch.image_spans.tolist():
            leads[start:end] = torch.arange(end - start).flip(0)
        spans = pairwise(batch.query_starts.tolist())
        for (start, end), context_len, pages in zip(spans, batch.context_lens.tolist(), batch.page_table, strict=True):
            if end == start:
                continue
            first_position = context_len - (end - start)
            self.tokens += [Token(position, pages.clone()) for position in range(first_position, context_len)]

            window = self._window or context_len
            query_positions = torch.arange(first_position, context_len, device=pages.device)
            first_keys = query_positions // window * window if self._chunked else query_positions - window + 1
            last_keys = query_positions + leads[start:end]
            key_positions = torch.arange(max(0, int(first_keys[0])), context_len, device=pages.device)
            request = Request(
                tokens=slice(start, end),
                pages=pages[key_positions // self._page_size],
                rows_in_page=key_positions % self._page_size,
                visible=(key_positions >= first_keys[:, None]) & (key_positions <= last_keys[:, None]),
            )
            self.requests.append(request)

    def batch_of(self, wanted: Tensor) -> PagedBatch:
        """Some of the step's tokens, each as a request that writes nothing."""
        tokens = [self.tokens[index] for index in wanted.tolist()]
        return PagedBatch(
            query_starts=torch.arange(len(tokens) + 1),
            context_lens=torch.tensor([token.position + 1 for token in tokens]),
            page_table=torch.stack([token.pages for token in tokens]),
            slots=torch.full_like(wanted, -1),
        )

    def write(self, cache: Tensor, rows: Tensor) -> None:
        """`Kernels.write_cache`."""
        tokens_per_row = self._page_size // cache.shape[1]
        is_written = (self._slots >= 0) & ((self._slots + 1) % tokens_per_row == 0)
        slots = self._slots[is_written]
        if cache.dtype == FP8:
            largest = torch.finfo(FP8).max
            rows = nan_unless_finite(rows.float()).clamp(-largest, largest).to(FP8)
        cache[slots // self._page_size, slots % self._page_size // tokens_per_row] = rows[is_written]

    def visible_rows(self, cache: Tensor, token: int) -> Tensor:
        """The numbers, within its request, of the rows that a token may read."""
        context_len = self.tokens[token].position + 1
        return torch.arange(context_len * cache.shape[1] // self._page_size, device=cache.device)

    def read(self, cache: Tensor, token: int, rows: Tensor, head: int = 0) -> Tensor:
        """[rows, head_dim] in float32, of one head. Negative rows are left out."""
        page_rows = cache.shape[1]
        rows = rows[rows >= 0].long()
        pages = self.tokens[token].pages[rows // page_rows]
        return cache[pages, rows % page_rows, head].float()
