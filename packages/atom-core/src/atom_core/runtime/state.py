"""Where each request's recurrent state is."""

from collections.abc import Hashable
from enum import IntEnum

import torch
from torch import Tensor

from atom_core.runtime.step import CachePlan, PagedBatch

ONE_PAGE = 1 << 30
"""The page size of a host that gives each request one slot."""
MAX_VERIFIED_TOKENS = 32
"""How many tokens of one request a step can verify."""
NO_SLOT = -1


class SegmentColumn(IntEnum):
    """The columns of a table of segments. A segment is consecutive tokens of one request."""

    FIRST_TOKEN = 0
    NUM_TOKENS = 1
    READ_SLOT = 2
    """Holds the state before the first token. With NO_SLOT that state is zero."""
    WRITE_SLOT = 3
    """Gets the state after the last token, unless it is NO_SLOT."""


class StatePlan(CachePlan):
    """A page table names the slot with a request's state up to each page of its tokens.

    A step reads the slot of the last token before it, and writes that of its own last token. So a prefix hit is never
    written or copied, and a request with no earlier tokens starts from zero, whoever had its slot before.

    A request with drafts writes nothing. Once the host knows which of them are accepted, those are computed again.
    """

    def __init__(self, max_tokens: int, page_size: int, device: torch.device) -> None:
        self._page_size = page_size
        with torch.inference_mode(False):
            self.segments = torch.zeros(max_tokens, len(SegmentColumn), dtype=torch.int64, device=device)
            """One for each request. Empty ones come last."""
        self.draft_token_indices: Tensor | None = None
        """The step's tokens that belong to requests with drafts."""
        self._batch: PagedBatch | None = None

    def update(self, batch: PagedBatch) -> None:
        query_lens = batch.query_starts.diff().long()
        ends = batch.context_lens.long()
        segments = self._segments(batch.page_table, batch.query_starts[:-1], ends - query_lens, ends)
        self._batch = batch
        self.draft_token_indices = None
        if batch.has_drafts is not None:
            segments[:, SegmentColumn.WRITE_SLOT].masked_fill_(batch.has_drafts, NO_SLOT)
            self.draft_token_indices = batch.has_drafts.repeat_interleave(query_lens).nonzero()[:, 0]
        self.segments.zero_()
        self.segments[: len(segments)] = _empty_ones_last(segments)

    def launch_shape(self) -> Hashable:
        return self.draft_token_indices is not None

    def commit_segments(self, num_rejected: Tensor) -> list[Tensor]:
        """Tables over `draft_token_indices`, to apply in turn. Each stops at a page's end, where a hit may start."""
        batch = self._batch
        self.draft_token_indices = None
        if batch is None or batch.has_drafts is None:
            return []
        query_lens = batch.query_starts.diff()[batch.has_drafts]
        context_lens = batch.context_lens[batch.has_drafts]
        page_table = batch.page_table[batch.has_drafts]
        accepted_ends = context_lens - num_rejected[batch.has_drafts]
        position_to_index = query_lens.cumsum(0) - context_lens

        tables = []
        starts = (context_lens - query_lens).long()
        while (starts < accepted_ends).any():
            page_ends = (starts // self._page_size + 1) * self._page_size
            ends = torch.minimum(accepted_ends, page_ends)
            tables.append(_empty_ones_last(self._segments(page_table, position_to_index + starts, starts, ends)))
            starts = ends
        return tables

    def _segments(self, page_table: Tensor, first_tokens: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """`starts` and `ends` are positions in each request."""
        last_positions = torch.stack([starts, ends], dim=1) - 1
        pages = last_positions.clamp(min=0) // self._page_size
        read_and_write_slots = page_table.gather(1, pages).masked_fill(last_positions < 0, NO_SLOT)
        return torch.cat([first_tokens[:, None], (ends - starts)[:, None], read_and_write_slots], dim=1)


def _empty_ones_last(segments: Tensor) -> Tensor:
    is_empty = segments[:, SegmentColumn.NUM_TOKENS] == 0
    return segments[is_empty.argsort(stable=True)]
