"""Cuts a step into work items for attention, on the device and into buffers that stay where they are."""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from atom_core.kernels.records import Capacity
from atom_core.kernels.triton.common import cdiv, next_power_of_2
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import RowView, view
from atom_core.runtime.step import CachePlan, PagedBatch

FEW_TOKENS = 16
"""A step of no more tokens is planned as decode, however few its requests."""
_SPLIT_UNIT = 64
"""In decode, the keys of a full item are a multiple of this many."""


class ItemColumn(IntEnum):
    """The columns of a table of work items. An item is consecutive tokens of one request, and a range of its keys."""

    FIRST_TOKEN = 0
    NUM_TOKENS = 1
    KEY_START = 2
    KEY_END = 3


def item_table(first_token: Tensor, num_tokens: Tensor, key_start: Tensor, key_end: Tensor) -> Tensor:
    """[num_items, 4], in the order of ItemColumn."""
    return torch.stack([first_token, num_tokens, key_start, key_end], dim=1)


class QueryTile(NamedTuple):
    """How a tile's rows divide between tokens and the query heads of one KV head."""

    num_tokens: int
    num_heads: int


class BatchView(NamedTuple):
    """What a kernel needs to find a token's rows in a paged cache."""

    positions: tl.tensor
    """[num_tokens]. Padding has -1."""
    request_ids: tl.tensor
    """[num_tokens]: each token's row of the page table."""
    page_table: RowView


class _Numbering(NamedTuple):
    """Items, numbered through their owners: requests in prefill, and tokens in decode."""

    owner: Tensor
    """[max_items]"""
    index_in_owner: Tensor
    """[max_items]"""
    owner_ends: Tensor
    """[num_owners]: one past each owner's last item."""


class TritonPlan(CachePlan):
    """A step's work items, and its own copy of the positions, slots and page table.

    In prefill an item is a tile of tokens with all their keys. In decode it is one token with a share of its keys, so
    that all workers get about as many, and the items' results are merged (split-KV, as in Flash-Decoding).
    Which form a step takes depends on its shapes alone, so a captured graph fits every step of those shapes.
    """

    def __init__(
        self,
        launch: Launcher,
        capacity: Capacity,
        num_heads: int,
        num_kv_heads: int,
        page_size: int,
        window: int | None,
        latent: bool = False,
        index_topk: int = 0,
    ) -> None:
        self.launch = launch
        self.num_heads = num_heads
        self.page_size = page_size
        self.window = window or 0
        self.index_topk = index_topk

        group_size = num_heads // num_kv_heads
        decode_rows = launch.target.tiles[TileKind.LATENT if latent else TileKind.DECODE].block_m
        prefill_rows = launch.target.tiles[TileKind.PREFILL].block_m
        prefill_heads = min(next_power_of_2(group_size), prefill_rows)
        self._decode_tile = QueryTile(num_tokens=1, num_heads=decode_rows)
        self._prefill_tile = self._decode_tile if latent else QueryTile(prefill_rows // prefill_heads, prefill_heads)
        programs_per_item = num_kv_heads * cdiv(group_size, decode_rows)
        self.num_workers = cdiv(2 * launch.target.num_sms, programs_per_item)
        """How many items of decode run at once, at two programs for each multiprocessor."""

        self.is_decode = True
        """Whether an item is one token and a share of its keys, as for any step of few tokens. Otherwise it is a tile
        of tokens and all their keys, so a request that decodes beside a prompt does not have its keys split."""
        self.num_tokens = 0
        self.max_items = 0
        """A bound that follows from the step's shapes. The true count, `num_items`, stays on the device."""
        self._captured = False
        self._device = launch.device
        self._allocate(capacity.max_tokens, capacity.max_requests, cdiv(capacity.max_context, page_size))

    def _allocate(self, max_tokens: int, max_requests: int, max_pages: int) -> None:
        if self._captured:
            raise RuntimeError("This step is larger than the host said that any would be, and graphs are captured.")
        max_items = 2 * max_tokens + max_requests + self.num_workers + 1
        with torch.inference_mode(False), self._device:
            self.slots = torch.zeros(max_tokens, dtype=torch.int64)
            self.positions = torch.zeros(next_power_of_2(max_tokens, 4), dtype=torch.int32)
            self.request_ids = torch.zeros_like(self.positions)
            self.page_table = torch.zeros(max_requests + 1, max_pages, dtype=torch.int32)
            self.items = torch.zeros(max_items, len(ItemColumn), dtype=torch.int32)
            self.num_items = torch.zeros(1, dtype=torch.int32)
            self.item_starts = torch.zeros(max_tokens + 1, dtype=torch.int32)
            """In decode, where each token's items begin."""

    @property
    def query_tile(self) -> QueryTile:
        """The tile that this step's items were cut for."""
        return self._decode_tile if self.is_decode else self._prefill_tile

    def batch_view(self) -> BatchView:
        """The step's tokens, as a kernel's argument."""
        return BatchView(self.positions, self.request_ids, view(RowView, self.page_table))

    def note_use(self) -> None:
        """Call before a launch. Once a graph has captured the buffers' addresses, they may not grow."""
        self._captured |= self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def update(self, batch: PagedBatch) -> None:
        num_tokens = len(batch.slots)
        num_requests, num_pages = batch.page_table.shape
        self._reserve(num_tokens, num_requests, num_pages)
        self.num_tokens = num_tokens
        self.is_decode = num_tokens <= max(num_requests, FEW_TOKENS)
        if not num_tokens:
            return
        self.slots[:num_tokens] = batch.slots
        self.page_table[:num_requests, :num_pages] = batch.page_table

        # The padding counts as one more request, whose context is empty.
        query_starts = pad(batch.query_starts.long(), (0, 1), value=num_tokens)
        context_lens = pad(batch.context_lens, (0, 1))
        token = torch.arange(num_tokens, device=self._device)
        request_ids = torch.searchsorted(query_starts[1:], token, right=True)
        positions = (context_lens[request_ids] + token - query_starts[request_ids + 1]).clamp(min=-1)
        self.positions[:num_tokens] = positions
        self.request_ids[:num_tokens] = request_ids

        items = self._decode_items(positions) if self.is_decode else self._prefill_items(query_starts, positions)
        self.items[: len(items)] = items
        self.max_items = len(items)

    def _reserve(self, num_tokens: int, num_requests: int, num_pages: int) -> None:
        max_tokens = len(self.slots)
        max_requests = len(self.page_table) - 1
        max_pages = self.page_table.shape[1]
        if num_tokens > max_tokens or num_requests > max_requests or num_pages > max_pages:
            self._allocate(max(num_tokens, max_tokens), max(num_requests, max_requests), max(num_pages, max_pages))

    def _key_range(self, position: Tensor, num_tokens: Tensor | int) -> tuple[Tensor, Tensor]:
        """The start and end of the keys that `num_tokens` tokens from `position` read. Padding reads none.

        In sparse attention they count entries of `topk_indices`, and not rows of the cache.
        """
        start = (position - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(position)
        end = (position + num_tokens) * (position >= 0)
        if self.index_topk:
            end = end.clamp(max=self.index_topk)
        return start, end

    def _prefill_items(self, query_starts: Tensor, positions: Tensor) -> Tensor:
        tile_tokens = self._prefill_tile.num_tokens
        items_per_request = (query_starts.diff() + tile_tokens - 1) // tile_tokens
        numbering = self._number_items(items_per_request, max_items=len(positions) // tile_tokens + len(query_starts))
        request = numbering.owner
        first_token = query_starts[request] + numbering.index_in_owner * tile_tokens
        num_tokens = (query_starts[request + 1] - first_token).clamp(0, tile_tokens)
        first_token = first_token.clamp(max=len(positions) - 1)  # of the spare items, which never run
        key_start, key_end = self._key_range(positions[first_token], num_tokens)
        return item_table(first_token, num_tokens, key_start, key_end)

    def _decode_items(self, positions: Tensor) -> Tensor:
        start, end = self._key_range(positions, 1)
        num_keys = end - start
        keys_per_item = (num_keys.sum() // (self.num_workers * _SPLIT_UNIT) + 1) * _SPLIT_UNIT
        items_per_token = ((num_keys + keys_per_item - 1) // keys_per_item).clamp(min=1)
        numbering = self._number_items(items_per_token, max_items=len(positions) + self.num_workers)
        self.item_starts[1 : len(positions) + 1] = numbering.owner_ends
        token = numbering.owner
        key_start = start[token] + numbering.index_in_owner * keys_per_item
        key_end = torch.minimum(key_start + keys_per_item, end[token])
        return item_table(token, torch.ones_like(token), key_start, key_end)

    def _number_items(self, items_per_owner: Tensor, max_items: int) -> _Numbering:
        """Also sets `num_items`."""
        owner_ends = items_per_owner.cumsum(0)
        owner_starts = owner_ends - items_per_owner
        self.num_items.copy_(owner_ends[-1:])
        item = torch.arange(max_items, device=self._device)
        owner = torch.searchsorted(owner_ends, item, right=True).clamp(max=len(items_per_owner) - 1)
        return _Numbering(owner=owner, index_in_owner=item - owner_starts[owner], owner_ends=owner_ends)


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
