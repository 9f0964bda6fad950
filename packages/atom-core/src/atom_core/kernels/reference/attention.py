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


def nan_unless_finite(scores: Tensor) -> Tensor:
    """A softmax or a rectifier would turn minus infinity into a plausible 0."""
    return scores.where(scores.isfinite(), torch.nan)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = nan_unless_finite(torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * scale)
    # A hidden key has weight 0, but 0 times NaN is NaN. So a value that is not finite moves into its score.
    finite = values.isfinite()
    scores = scores.where(finite.all(-1).T[:, None, None], torch.nan).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(queries), 1)], dim=-1
        )
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values.float().where(finite, 0)).flatten(1, 2)


class ReferencePlan(CachePlan):
    def __init__(self, page_size: int, window: int | None) -> None:
        self._page_size = page_size
        self._window = window
        self._slots = torch.empty(0, dtype=torch.int64)
        self.requests: list[Request] = []
        self.places: list[tuple[int, Tensor]] = []
        """Of each real token: its position, and its request's pages."""

    def update(self, batch: PagedBatch) -> None:
        self._slots = batch.slots.clone()
        self.requests = []
        self.places = []
        spans = pairwise(batch.query_starts.tolist())
        for (first, end), context, pages in zip(spans, batch.context_lens.tolist(), batch.page_table, strict=True):
            if end == first:
                continue
            self.places += [(position, pages.clone()) for position in range(context - (end - first), context)]
            window = self._window or context
            queries = torch.arange(context - (end - first), context, device=pages.device)
            keys = torch.arange(max(0, int(queries[0]) - window + 1), context, device=pages.device)
            age = queries[:, None] - keys
            rows = (pages[keys // self._page_size], keys % self._page_size)
            self.requests.append(Request(slice(first, end), rows, (age >= 0) & (age < window)))

    def write(self, cache: Tensor, rows: Tensor) -> None:
        ratio = self._page_size // cache.shape[1]
        real = (self._slots >= 0) & ((self._slots + 1) % ratio == 0)
        cache[self._slots[real] // self._page_size, self._slots[real] % self._page_size // ratio] = rows[real]

    def visible(self, cache: Tensor, token: int) -> Tensor:
        """The numbers of the rows that a token may read."""
        return torch.arange((self.places[token][0] + 1) * cache.shape[1] // self._page_size, device=cache.device)

    def read(self, cache: Tensor, token: int, rows: Tensor) -> Tensor:
        """[rows, width] in float32, from a cache of one head. Negative rows are left out."""
        rows = rows[rows >= 0].long()
        return cache[self.places[token][1][rows // cache.shape[1]], rows % cache.shape[1], 0].float()
