"""Where each request's recurrent state is."""

import torch
from torch import Tensor

from atom_core.runtime.step import CachePlan, PagedBatch

ONE_PAGE = 1 << 30
"""The page size of a host that gives each request one slot."""
MOST_TENTATIVE = 32
"""How many tokens of one request a step can verify."""


class StatePlan(CachePlan):
    """A page table names the slot with a request's state up to each page of its tokens.

    A step reads the slot of the last token before it, and writes that of its own last token. So a prefix hit is never
    written or copied, and a request with no earlier tokens starts from zero, whoever had its slot before.

    A request with drafts writes nothing. Once the host knows which of them stand, those are run again.
    """

    def __init__(self, max_tokens: int, page_size: int, device: torch.device) -> None:
        self._page_size = page_size
        with torch.inference_mode(False):
            self.runs = torch.zeros(max_tokens, 4, dtype=torch.int64, device=device)
            """First token, token count, slot to read or -1, and slot to write or -1. Empty ones come last."""
        self.tentative_tokens: Tensor | None = None
        self._batch: PagedBatch | None = None

    def update(self, batch: PagedBatch) -> None:
        counts, ends = batch.query_starts.diff().long(), batch.context_lens.long()
        runs = self._runs(batch.page_table, batch.query_starts[:-1], ends - counts, ends)
        self._batch, self.tentative_tokens = batch, None
        if batch.tentative is not None:
            runs[:, 3].masked_fill_(batch.tentative, -1)
            self.tentative_tokens = batch.tentative.repeat_interleave(counts).nonzero()[:, 0]
        self.runs.zero_()
        self.runs[: len(runs)] = _empty_ones_last(runs)

    def settling(self, rejected: Tensor) -> list[Tensor]:
        """Tables for the tentative tokens alone, to run in turn. Each stops at a page's end, where a hit may start."""
        batch = self._batch
        if batch is None or batch.tentative is None:
            return []
        counts, ends, table = (
            part[batch.tentative] for part in (batch.query_starts.diff(), batch.context_lens, batch.page_table)
        )
        done, goal, tables = (ends - counts).long(), ends - rejected[batch.tentative], []
        offsets = counts.cumsum(0) - ends
        while (done < goal).any():
            reached = torch.minimum(goal, (done // self._page_size + 1) * self._page_size)
            tables.append(_empty_ones_last(self._runs(table, offsets + done, done, reached)))
            done = reached
        return tables

    def _runs(self, page_table: Tensor, firsts: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        lasts = torch.stack([starts, ends], dim=1) - 1
        slots = page_table.gather(1, lasts.clamp(min=0) // self._page_size).masked_fill(lasts < 0, -1)
        return torch.cat([firsts[:, None], (ends - starts)[:, None], slots], dim=1)


def _empty_ones_last(runs: Tensor) -> Tensor:
    return runs[(runs[:, 1] == 0).argsort(stable=True)]
