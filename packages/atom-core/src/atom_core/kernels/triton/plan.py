"""A step as the kernels read it, made on the device by one launch, in buffers that stay where they are."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.arguments import Capacity, LatentShape
from atom_core.kernels.triton.common import cdiv, next_power_of_2
from atom_core.kernels.triton.items import (
    EXPANDED_BLOCK,
    BatchView,
    Cutting,
    Expansion,
    ItemColumn,
    MergeColumn,
    Table,
    cut_step,
)
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import RowView, view
from atom_core.runtime.step import CachePlan, PagedBatch

FEW_TOKENS = 16
"""A step of no more tokens is planned as decode, however few its requests."""
_MOST_SPLIT = 4
"""Beside prompts, a request with at most this many new tokens is split all the same."""
_EXPANDED_CHANNELS = 256 << 20
"""The size of MLA's workspace, unless a step's own tokens need more: 512 MiB in 16 bits."""
_EXPANDED_PER_TOKEN = 32
"""Nor does it have more rows than this for each token of the step."""
SPARE_EXPANDED_ROWS = 256
"""At its end, for a library that reads whole tiles."""


class QueryTile(NamedTuple):
    """How a tile's rows divide between tokens and the query heads of one KV head."""

    num_tokens: int
    num_heads: int


class TritonPlan(CachePlan):
    """A step's work items, which items.py explains, and its own copy of the positions, slots and page table.

    What is launched for a step depends on its shapes alone, so a captured graph fits every step of those shapes.
    """

    def __init__(
        self,
        launch: Launcher,
        capacity: Capacity,
        num_heads: int,
        num_kv_heads: int,
        page_size: int,
        window: int | None,
        latent: LatentShape | None = None,
        index_topk: int = 0,
    ) -> None:
        self.launch = launch
        self.num_heads = num_heads
        self.page_size = page_size
        self.window = window or 0
        self.index_topk = index_topk
        self.latent = latent
        self._most_expanded = 0
        if latent and not index_topk:
            row_width = latent.qk_nope_head_dim + latent.qk_rope_head_dim + latent.v_head_dim
            self._most_expanded = max(1, _EXPANDED_CHANNELS // (num_heads * row_width) - SPARE_EXPANDED_ROWS)

        group_size = num_heads // num_kv_heads
        decode_rows = launch.target.tiles[TileKind.LATENT if latent else TileKind.DECODE].block_m
        prefill_rows = launch.target.tiles[TileKind.PREFILL].block_m
        prefill_heads = min(next_power_of_2(group_size), prefill_rows)
        self.decode_tile = QueryTile(num_tokens=1, num_heads=decode_rows)
        self.prefill_tile = self.decode_tile if latent else QueryTile(prefill_rows // prefill_heads, prefill_heads)
        programs_per_item = num_kv_heads * cdiv(group_size, decode_rows)
        self.num_workers = cdiv(2 * launch.target.num_sms, programs_per_item)
        """How many shares run at once, at two programs for each multiprocessor."""

        self.is_decode = True
        """Whether every request is split, so that there are no tiles."""
        self.num_tokens = 0
        self.max_tiles = 0
        """A bound that follows from the step's shapes, as do the next three."""
        self.max_merges = 0
        self.max_expanded_tiles = 0
        self.max_expanded_rows = 0
        self._captures_prompts = capacity.captures_prompts
        self._captured = False
        self._on_gpu = launch.device.type == "cuda"
        self._allocate(capacity.max_tokens, capacity.max_requests, cdiv(capacity.max_context, page_size))

    def _allocate(self, max_tokens: int, max_requests: int, max_pages: int) -> None:
        if self._captured:
            raise RuntimeError("This step is larger than the host said that any would be, and graphs are captured.")

        def table(max_rows: int, num_columns: int) -> Table:
            return Table(torch.zeros(max_rows, num_columns, dtype=torch.int32), torch.zeros(1, dtype=torch.int32))

        with torch.inference_mode(False), self.launch.device:
            self.slots = torch.zeros(max_tokens, dtype=torch.int64)
            self.positions = torch.zeros(next_power_of_2(max_tokens, 4), dtype=torch.int32)
            self.request_ids = torch.zeros_like(self.positions)
            self.page_table = torch.zeros(max_requests + 1, max_pages, dtype=torch.int32)
            self.tiles = table(max_tokens, len(ItemColumn))
            self.shares = table(max_tokens + self.num_workers, len(ItemColumn))
            self.merges = table(max_tokens, len(MergeColumn))
            max_key_blocks = max_requests + cdiv(_EXPANDED_PER_TOKEN * max_tokens, EXPANDED_BLOCK)
            self.expansion = Expansion(
                tiles=table(max_tokens, len(ItemColumn)),
                key_blocks=table(max_key_blocks, len(ItemColumn)),
                first_rows=torch.zeros(max_requests + 1, dtype=torch.int32),
                is_absorbed=torch.zeros(max_tokens, dtype=torch.bool),
            )
        self._room = (max_tokens, max_requests, max_pages)
        self._batch_view = BatchView(self.positions, self.request_ids, view(RowView, self.page_table))
        self._cutting = Cutting(
            page_size=self.page_size,
            window=self.window,
            index_topk=self.index_topk,
            tile_tokens=self.prefill_tile.num_tokens,
            num_workers=self.num_workers,
            block_requests=next_power_of_2(max_requests + 1, 16),
        )

    def batch_view(self) -> BatchView:
        """The step's tokens, as a kernel's argument."""
        return self._batch_view

    def launch_shape(self) -> Hashable:
        return self._room, self.max_tiles, self.max_merges, self.max_expanded_tiles

    def note_use(self) -> None:
        """Call before a launch. Once a graph has captured the buffers' addresses, they may not grow."""
        if self._on_gpu and not self._captured:
            self._captured = torch.cuda.is_current_stream_capturing()

    def update(self, batch: PagedBatch) -> None:
        (num_tokens,) = batch.slots.shape
        num_requests, num_pages = batch.page_table.shape
        room = tuple(map(max, self._room, (num_tokens, num_requests, num_pages)))
        if room != self._room:
            self._allocate(*room)
        self.num_tokens = num_tokens
        self.is_decode = num_tokens <= FEW_TOKENS or (num_tokens <= num_requests and not self._captures_prompts)
        if not num_tokens:
            return
        most_split = num_tokens if self.is_decode else _MOST_SPLIT
        most_requests = next_power_of_2(num_requests + 1, 16)  # rounded up, so that the same launches recur
        self.max_merges = min(num_tokens, most_split * most_requests)
        most_partial_tiles = min(most_requests, num_tokens // _MOST_SPLIT)
        self.max_tiles = 0 if self.is_decode else num_tokens // self.prefill_tile.num_tokens + most_partial_tiles
        self.max_expanded_tiles = self.max_expanded_rows = 0
        if self._most_expanded and not self.is_decode:
            self.max_expanded_tiles = num_tokens // EXPANDED_BLOCK + most_partial_tiles
            self.max_expanded_rows = max(num_tokens, min(self._most_expanded, _EXPANDED_PER_TOKEN * num_tokens))
        host_pages = batch.page_table if batch.page_table.stride(1) == 1 else batch.page_table.contiguous()
        self.launch(
            cut_step,
            grid=(num_requests + 1,),
            batch=self._batch_view,
            slots=self.slots,
            tiles=self.tiles,
            shares=self.shares,
            merges=self.merges,
            expansion=self.expansion if self.max_expanded_rows else None,
            query_starts=batch.query_starts.contiguous(),
            context_lens=batch.context_lens.contiguous(),
            host_pages=host_pages,
            host_slots=batch.slots.contiguous(),
            host_row_stride=host_pages.stride(0),
            num_pages=num_pages,
            num_requests=num_requests,
            num_tokens=num_tokens,
            most_split=most_split,
            most_expanded=self.max_expanded_rows,
            CUTTING=self._cutting,
        )


class PlannedCache(NamedTuple):
    """A Cached whose plan is known to be Triton's."""

    rows: Tensor
    plan: TritonPlan

    @property
    def page_rows(self) -> int:
        """How many rows a page has."""
        return self.rows.shape[1]

    @property
    def tokens_per_row(self) -> int:
        """1, unless the cache is compressed."""
        return self.plan.page_size // self.page_rows
