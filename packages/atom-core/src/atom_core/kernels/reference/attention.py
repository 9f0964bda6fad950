from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from atom_core.runtime.step import CachePlan, PagedBatch


@dataclass(frozen=True)
class Request:
    tokens: slice
    rows: tuple[Tensor, Tensor]
    """The page and the offset of each cached token that some query sees."""
    visible: Tensor
    """[queries, rows]"""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        return attend(queries, keys, values, self.visible, scale, sinks)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = (torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * scale).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(queries), 1)], dim=-1
        )
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)


class ReferencePlan(CachePlan):
    def __init__(self, page_size: int, window: int | None) -> None:
        self._page_size = page_size
        self._window = window
        self._slots = torch.empty(0, dtype=torch.int64)
        self.requests: list[Request] = []

    def update(self, batch: PagedBatch) -> None:
        self._slots = batch.slots.clone()
        self.requests = []
        spans = pairwise(batch.query_starts.tolist())
        for (first, end), context, pages in zip(spans, batch.context_lens.tolist(), batch.page_table, strict=True):
            if end == first:
                continue
            window = self._window or context
            queries = torch.arange(context - (end - first), context, device=pages.device)
            keys = torch.arange(max(0, int(queries[0]) - window + 1), context, device=pages.device)
            age = queries[:, None] - keys
            rows = (pages[keys // self._page_size], keys % self._page_size)
            self.requests.append(Request(slice(first, end), rows, (age >= 0) & (age < window)))

    def write(self, cache: Tensor, rows: Tensor) -> None:
        real = self._slots >= 0
        cache[self._slots[real] // self._page_size, self._slots[real] % self._page_size] = rows[real]
