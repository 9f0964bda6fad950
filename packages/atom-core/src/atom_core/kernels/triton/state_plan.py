"""A recurrent layer's plan, made by one launch."""

import triton
import triton.language as tl

from atom_core.kernels.triton.launching import Launcher
from atom_core.runtime import state
from atom_core.runtime.state import SegmentColumn, StatePlan
from atom_core.runtime.step import PagedBatch

SEGMENT_COLUMNS = tl.constexpr(len(SegmentColumn))
FIRST_TOKEN = tl.constexpr(SegmentColumn.FIRST_TOKEN.value)
NUM_TOKENS = tl.constexpr(SegmentColumn.NUM_TOKENS.value)
READ_SLOT = tl.constexpr(SegmentColumn.READ_SLOT.value)
WRITE_SLOT = tl.constexpr(SegmentColumn.WRITE_SLOT.value)
_NO_SLOT = tl.constexpr(state.NO_SLOT)


@triton.jit(
    do_not_specialize=["row_stride", "column_stride", "num_requests", "num_rows"],
    do_not_specialize_on_alignment=["query_starts", "context_lens", "page_table"],
)
def _list_segments(
    segments: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_table: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    num_requests: tl.tensor,
    num_rows: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (1,). Lists the requests that have tokens, and empties the rest of the first `num_rows` rows."""
    count = 0
    for done in range(0, num_requests, BLOCK):
        request = done + tl.arange(0, BLOCK)
        first_token = tl.load(query_starts + request, request < num_requests, other=0)
        num_tokens = tl.load(query_starts + request + 1, request < num_requests, other=0) - first_token
        is_listed = num_tokens > 0
        last = tl.load(context_lens + request, is_listed, other=0) - 1
        last_before = last - num_tokens
        slots = page_table + request.to(tl.int64) * row_stride
        entry = segments + (count + tl.cumsum(is_listed.to(tl.int32)) - 1) * SEGMENT_COLUMNS
        read_slot = tl.load(slots + last_before // PAGE_SIZE * column_stride, last_before >= 0, other=_NO_SLOT)
        write_slot = tl.load(slots + last // PAGE_SIZE * column_stride, last >= 0, other=_NO_SLOT)
        tl.store(entry + FIRST_TOKEN, first_token, is_listed)
        tl.store(entry + NUM_TOKENS, num_tokens, is_listed)
        tl.store(entry + READ_SLOT, read_slot, is_listed)
        tl.store(entry + WRITE_SLOT, write_slot, is_listed)
        count += tl.sum(is_listed.to(tl.int32))
    for done in range(count, num_rows, BLOCK):
        row = done + tl.arange(0, BLOCK)
        tl.store(segments + row * SEGMENT_COLUMNS + NUM_TOKENS, 0, row < num_rows)


class TritonStatePlan(StatePlan):
    """A step with drafts is left to torch."""

    def __init__(self, launch: Launcher, max_tokens: int, page_size: int) -> None:
        super().__init__(max_tokens, page_size, launch.device)
        self._launch = launch

    def update(self, batch: PagedBatch) -> None:
        if batch.has_drafts is not None:
            super().update(batch)
            return
        self._batch = batch
        self.draft_token_indices = None
        num_requests = batch.page_table.shape[0]
        row_stride, column_stride = batch.page_table.stride()
        self._launch(
            _list_segments,
            grid=(1,),
            segments=self.segments,
            query_starts=batch.query_starts.contiguous(),
            context_lens=batch.context_lens.contiguous(),
            page_table=batch.page_table,
            row_stride=row_stride,
            column_stride=column_stride,
            num_requests=num_requests,
            num_rows=self.segments.shape[0],
            PAGE_SIZE=self._page_size,
            BLOCK=1024,
        )
