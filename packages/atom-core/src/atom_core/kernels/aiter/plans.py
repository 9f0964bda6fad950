"""Triton's plans, with what AITER's attention needs besides. In decode each token counts as a request of its own."""

from typing import Any

import torch
import triton
import triton.language as tl

from atom_core.kernels.triton.common import at, view
from atom_core.kernels.triton.plan import FEW_TOKENS, TritonPlan
from atom_core.runtime.step import PagedBatch

_MOST_SPLITS = 16
_METADATA = "work_meta_data work_indptr work_info_set reduce_indptr reduce_final_map reduce_partial_map"


class _DecodePlan(TritonPlan):
    def _allocate(self, tokens: int, requests: int, pages: int) -> None:
        super()._allocate(tokens, requests, pages)
        self.most_decoding = max(requests, FEW_TOKENS)
        with torch.inference_mode(False), self.launch.device:
            self.counting = torch.arange(self.most_decoding + 1, dtype=torch.int32)
            self.lengths = torch.ones(self.most_decoding, dtype=torch.int32)
            """Padding reads one row of page 0, since AITER divides by the sum over no rows."""
            self.is_padding = torch.zeros(len(self.slots), 1, 1, dtype=torch.bool)

    def update(self, batch: PagedBatch) -> None:
        super().update(batch)
        positions = self.positions[: self.tokens]
        self.is_padding[: self.tokens, 0, 0] = positions < 0
        if self.decoding:
            self.lengths[: self.tokens] = positions.clamp(min=0) + 1


class PagedPlan(_DecodePlan):
    def _allocate(self, tokens: int, requests: int, pages: int) -> None:
        super()._allocate(tokens, requests, pages)
        with torch.inference_mode(False), self.launch.device:
            self.token_tables = torch.zeros(self.most_decoding, pages, dtype=torch.int32)

    def update(self, batch: PagedBatch) -> None:
        super().update(batch)
        if self.decoding:
            own = self.table[self.requests[: self.tokens]].clamp(min=0)
            self.token_tables[: self.tokens] = own.masked_fill(self.is_padding[: self.tokens, 0], 0)
        else:  # which is never captured
            self.query_starts = batch.query_starts.int()
            self.context_lens = batch.context_lens.int()
            self.key_starts = torch.nn.functional.pad(self.context_lens.cumsum(0), (1, 0)).int()
            self.request_tables = batch.page_table.clamp(min=0).int()


@triton.jit
def _list_slots(
    slots: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    requests: tl.tensor,
    tables: tl.tuple,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    start = tl.load(starts + token)
    seen = tl.load(positions + token) + 1
    table = at(tables, tl.load(requests + token))
    for first in range(0, tl.maximum(seen, 1), BLOCK):
        row = first + tl.arange(0, BLOCK)
        slot = tl.load(table + row // PAGE, row < seen, other=0) * PAGE + row % PAGE
        tl.store(slots + start + row, slot, row < tl.maximum(seen, 1))


class PersistentLatentPlan(_DecodePlan):
    """AITER's persistent MLA takes pages of one token, so the plan lists every slot."""

    def __init__(self, aiter: Any, dtype: torch.dtype, *arguments: Any) -> None:
        self._aiter = aiter
        self._dtype = dtype
        super().__init__(*arguments)

    def _allocate(self, tokens: int, requests: int, pages: int) -> None:
        super()._allocate(tokens, requests, pages)
        most = self.most_decoding
        dtype = self._dtype
        kinds = self._aiter.get_mla_metadata_info_v1(most, 1, self.heads, dtype, dtype, is_sparse=False, fast_mode=True)
        with torch.inference_mode(False), self.launch.device:
            # The first holds the addresses of the next two.
            self.metadata = {
                name: torch.empty(shape, dtype=kind)
                for name, (shape, kind) in zip(_METADATA.split(), kinds, strict=True)
            }
            self.key_starts = torch.zeros(most + 1, dtype=torch.int32)
            self.ones = torch.ones(most, dtype=torch.int32)
            self.key_slots = torch.zeros(most * pages * self.page_size, dtype=torch.int32)

    def update(self, batch: PagedBatch) -> None:
        super().update(batch)
        if not (tokens := self.tokens) or not self.decoding:
            return
        self.key_starts[1 : tokens + 1] = self.lengths[:tokens].cumsum(0)
        places = self.positions, self.requests, view(self.table)
        self.launch(_list_slots, (tokens,), self.key_slots, self.key_starts, *places, self.page_size, 1024)
        buffers = dict(self.metadata)
        self._aiter.get_mla_metadata_v1(
            self.counting[: tokens + 1],
            self.key_starts[: tokens + 1],
            self.ones[:tokens],
            self.heads,
            1,
            True,
            buffers.pop("work_meta_data"),
            **buffers,  # by name, since this function takes two of them in another order than the others do
            page_size=1,
            kv_granularity=16,
            max_seqlen_qo=1,
            uni_seqlen_qo=1,
            fast_mode=True,
            max_split_per_batch=_MOST_SPLITS,
            dtype_q=self._dtype,
            dtype_kv=self._dtype,
        )
