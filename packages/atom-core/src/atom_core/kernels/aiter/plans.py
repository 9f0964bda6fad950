"""What AITER's persistent MLA needs besides the plan that all libraries take."""

from typing import Any

import torch
import triton
import triton.language as tl

from atom_core.kernels.arguments import Capacity, LatentShape
from atom_core.kernels.triton.items import BatchView
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.library_plan import LibraryPlan
from atom_core.kernels.triton.views import row_ptr
from atom_core.runtime.step import PagedBatch

MLA_HEAD_UNIT = 16
"""Its MLA takes heads in multiples of this. Fewer are repeated, which costs little, since all read the same rows."""
_MAX_SPLITS = 16
_MLA_METADATA = (
    "work_meta_data",  # which holds the addresses of the next two
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)
"""AITER's names for its buffers, in the order that it gives their shapes."""


@triton.jit
def _list_slots(
    key_slots: tl.tensor, key_starts: tl.tensor, batch: BatchView, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Grid: (tokens,). Lists the slots of a token's context from its `key_starts` on. Padding gets slot 0."""
    token = tl.program_id(0)
    key_start = tl.load(key_starts + token)
    context_len = tl.load(batch.positions + token) + 1
    pages = row_ptr(batch.page_table, tl.load(batch.request_ids + token))
    num_listed = tl.maximum(context_len, 1)
    for block_start in range(0, num_listed, BLOCK):
        row = block_start + tl.arange(0, BLOCK)
        page = tl.load(pages + row // PAGE_SIZE, row < context_len, other=0)
        tl.store(key_slots + key_start + row, page * PAGE_SIZE + row % PAGE_SIZE, row < num_listed)


class PersistentLatentPlan(LibraryPlan):
    """AITER's persistent MLA takes pages of one token, so the plan lists every slot."""

    def __init__(
        self, aiter: Any, dtype: torch.dtype, launch: Launcher, capacity: Capacity, shape: LatentShape, page_size: int
    ) -> None:
        self._aiter = aiter
        self._dtype = dtype
        self.padded_heads = max(shape.num_heads, MLA_HEAD_UNIT)
        super().__init__(
            launch, capacity, shape.num_heads, num_kv_heads=1, page_size=page_size, window=None, latent=shape
        )

    def _allocate(self, max_tokens: int, max_requests: int, max_pages: int) -> None:
        super()._allocate(max_tokens, max_requests, max_pages)
        max_batch = self.max_decode_tokens
        max_query_len = 1
        shapes_and_dtypes = self._aiter.get_mla_metadata_info_v1(
            max_batch,
            max_query_len,
            self.padded_heads,
            self._dtype,
            self._dtype,
            is_sparse=False,
            fast_mode=True,
            max_split_per_batch=_MAX_SPLITS,
        )
        with torch.inference_mode(False), self.launch.device:
            self.metadata = {
                name: torch.empty(shape, dtype=dtype)
                for name, (shape, dtype) in zip(_MLA_METADATA, shapes_and_dtypes, strict=True)
            }
            self.key_starts = torch.zeros(max_batch + 1, dtype=torch.int32)
            self.last_page_lens = torch.ones(max_batch, dtype=torch.int32)
            self.key_slots = torch.zeros(max_batch * self.max_context, dtype=torch.int32)

    def update(self, batch: PagedBatch) -> None:
        super().update(batch)
        num_tokens = self.num_tokens
        if not num_tokens or not self.is_decode:
            return
        self.key_starts[1 : num_tokens + 1] = self.tokens.context_lens.cumsum(0)
        self.launch(
            _list_slots,
            grid=(num_tokens,),
            key_slots=self.key_slots,
            key_starts=self.key_starts,
            batch=self.batch_view(),
            PAGE_SIZE=self.page_size,
            BLOCK=1024,
        )
        buffers = dict(self.metadata)
        self._aiter.get_mla_metadata_v1(
            self.tokens.query_starts,
            self.key_starts[: num_tokens + 1],
            self.last_page_lens[:num_tokens],
            self.padded_heads,
            1,  # num_heads_k
            True,  # is_causal
            buffers.pop("work_meta_data"),
            **buffers,  # by name, since this function takes two of them in another order than the others do
            page_size=1,
            kv_granularity=16,
            max_seqlen_qo=1,
            uni_seqlen_qo=1,
            fast_mode=True,
            max_split_per_batch=_MAX_SPLITS,
            dtype_q=self._dtype,
            dtype_kv=self._dtype,
        )
