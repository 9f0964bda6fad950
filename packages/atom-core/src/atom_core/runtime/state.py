"""Where each request's recurrent state is."""

import torch

from atom_core.runtime.step import CachePlan, PagedBatch

ONE_PAGE = 1 << 30
"""The page size of a host that gives each request one slot."""


class StatePlan(CachePlan):
    """A page table names the slot with a request's state up to each page of its tokens.

    A step reads the slot of the last token before it, and writes that of its own last token. So a prefix hit is never
    written or copied, and a request with no earlier tokens starts from zero, whoever had its slot before.
    """

    def __init__(self, max_tokens: int, page_size: int, device: torch.device) -> None:
        self._page_size = page_size
        with torch.inference_mode(False):
            self.runs = torch.zeros(max_tokens, 4, dtype=torch.int64, device=device)
            """First token, token count, slot to read or -1, and slot to write. A count of 0 ends them."""

    def update(self, batch: PagedBatch) -> None:
        counts, ends = batch.query_starts.diff().long(), batch.context_lens.long()
        lasts = torch.stack([ends - counts, ends], dim=1) - 1
        slots = batch.page_table.gather(1, lasts.clamp(min=0) // self._page_size).masked_fill(lasts < 0, -1)
        runs = torch.cat([batch.query_starts[:-1, None], counts[:, None], slots], dim=1)
        self.runs[: len(runs) + 1] = 0
        self.runs[: len(runs)] = runs[(counts == 0).argsort(stable=True)]
