"""Triton's plan, with the step also in the form that libraries of attention take. One more launch makes that."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from atom_core.kernels.triton.common import cdiv
from atom_core.kernels.triton.items import BatchView
from atom_core.kernels.triton.plan import FEW_TOKENS, TritonPlan
from atom_core.kernels.triton.views import row_ptr
from atom_core.runtime.step import PagedBatch

_BLOCK = tl.constexpr(256)
_TABLE_UNIT = 8
"""Some kernels read a page table in steps of up to this many."""


class Sequences(NamedTuple):
    """A batch in contiguous int32. The starts have one entry more than there are sequences."""

    query_starts: tl.tensor
    key_starts: tl.tensor
    context_lens: tl.tensor
    page_table: tl.tensor


@triton.jit
def _list_token(tokens: Sequences, batch: BatchView, PAGE_SIZE: tl.constexpr) -> None:
    """Padding reads one row of page 0, since a library may divide by the sum over no rows."""
    token = tl.program_id(0)
    position = tl.load(batch.positions + token)
    tl.store(tokens.context_lens + token, tl.maximum(position, 0) + 1)
    pages = row_ptr(batch.page_table, tl.load(batch.request_ids + token))
    num_pages = tl.maximum(position, 0) // PAGE_SIZE + 1
    for done in range(0, num_pages, _BLOCK):
        index = done + tl.arange(0, _BLOCK)
        page = tl.load(pages + index, (index < num_pages) & (position >= 0), other=0)
        own_row = tokens.page_table + token.to(tl.int64) * batch.page_table.row_stride
        tl.store(own_row + index, tl.maximum(page, 0), index < num_pages)


@triton.jit(
    do_not_specialize=["num_requests", "num_tokens"], do_not_specialize_on_alignment=["query_starts", "context_lens"]
)
def _list_sequences(
    requests: Sequences,
    tokens: Sequences | None,
    is_padding: tl.tensor,
    batch: BatchView,
    is_absorbed: tl.tensor | None,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    num_requests: tl.tensor,
    num_tokens: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
) -> None:
    """Grid: (tokens,) if it lists them, and otherwise (1,). A request that MLA has expanded gets no context."""
    if tokens is not None:
        _list_token(tokens, batch, PAGE_SIZE)
    if tl.program_id(0) == 0:
        request = tl.arange(0, BLOCK_REQUESTS)
        starts = tl.load(query_starts + request, request <= num_requests, other=num_tokens)
        lengths = tl.load(context_lens + request, request < num_requests, other=0)
        if is_absorbed is not None:
            lengths = tl.where(tl.load(is_absorbed + starts, starts < num_tokens, other=0) != 0, lengths, 0)
        tl.store(requests.query_starts + request, starts, request <= num_requests)
        tl.store(requests.key_starts + request, tl.cumsum(lengths) - lengths, request <= num_requests)
        tl.store(requests.context_lens + request, lengths, request < num_requests)
        for done in range(0, num_tokens, _BLOCK):
            token = done + tl.arange(0, _BLOCK)
            tl.store(is_padding + token, tl.load(batch.positions + token, token < num_tokens) < 0, token < num_tokens)


class LibraryPlan(TritonPlan):
    """`requests` is the step as it is. In `tokens`, which only a step of decode fills, each token is a sequence."""

    requests: Sequences
    tokens: Sequences
    """It has no `key_starts`."""
    is_padding: torch.Tensor
    """[num_tokens, 1, 1]"""

    def _allocate(self, max_tokens: int, max_requests: int, max_pages: int) -> None:
        max_pages = cdiv(max_pages, _TABLE_UNIT) * _TABLE_UNIT
        super()._allocate(max_tokens, max_requests, max_pages)
        self.max_context = max_pages * self.page_size
        self.max_decode_tokens = max(max_requests, FEW_TOKENS)
        with torch.inference_mode(False), self.launch.device:
            query_starts, key_starts, context_lens = (
                torch.zeros(max_requests + 1, dtype=torch.int32) for _ in range(3)
            )
            self._requests = Sequences(query_starts, key_starts, context_lens, self.page_table)
            counting = torch.arange(self.max_decode_tokens + 1, dtype=torch.int32)
            token_pages = torch.zeros(self.max_decode_tokens, max_pages, dtype=torch.int32)
            self._tokens = Sequences(counting, counting, torch.ones_like(counting), token_pages)
            self._is_padding = torch.zeros(max_tokens, 1, 1, dtype=torch.bool)
        self._viewed: tuple[int, int] | None = None

    def update(self, batch: PagedBatch) -> None:
        super().update(batch)
        num_requests = batch.page_table.shape[0]
        if self._viewed != (num_requests, self.num_tokens):
            self._viewed = (num_requests, self.num_tokens)
            self.requests = _first(self._requests, num_requests)
            self.tokens = _first(self._tokens, self.num_tokens)
            self.is_padding = self._is_padding[: self.num_tokens]
        self.launch(
            _list_sequences,
            grid=(self.num_tokens if self.is_decode else 1,),
            requests=self._requests,
            tokens=self._tokens if self.is_decode else None,
            is_padding=self._is_padding,
            batch=self.batch_view(),
            is_absorbed=self.expansion.is_absorbed if self.max_expanded_rows else None,
            query_starts=batch.query_starts.contiguous(),
            context_lens=batch.context_lens.contiguous(),
            num_requests=num_requests,
            num_tokens=self.num_tokens,
            PAGE_SIZE=self.page_size,
            BLOCK_REQUESTS=self._cutting.block_requests,
        )


def _first(sequences: Sequences, count: int) -> Sequences:
    return Sequences(
        query_starts=sequences.query_starts[: count + 1],
        key_starts=sequences.key_starts[: count + 1],
        context_lens=sequences.context_lens[:count],
        page_table=sequences.page_table[:count],
    )
