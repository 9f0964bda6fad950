"""Cuts a step into items of attention, on the device and into buffers that stay where they are."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from atom_core.kernels.interface import Capacity
from atom_core.kernels.triton.common import blocks, padded
from atom_core.kernels.triton.launching import Launcher
from atom_core.runtime.step import CachePlan, PagedBatch

FEW_TOKENS = 16
_LEAST_KEYS = 64


class Heads(NamedTuple):
    """How a tile's rows divide between tokens and the query heads of one KV head."""

    tokens: int
    heads: int


class TritonPlan(CachePlan):
    """An item is its first token, its count of tokens, and the start and end of the keys that they read.

    In decode each token's keys are cut so that all workers get an equal share, and their results are merged. Which
    form a step takes depends on its shapes alone, so a captured graph fits every step of those shapes.
    """

    def __init__(
        self,
        launch: Launcher,
        capacity: Capacity,
        heads: int,
        kv_heads: int,
        page_size: int,
        window: int | None,
        latent: bool = False,
        selects: int = 0,
    ) -> None:
        self.launch = launch
        self.heads = heads
        self.page_size = page_size
        self.window = window or 0
        self.selects = selects
        group = heads // kv_heads
        tiles = launch.target.tiles
        self.in_decode = Heads(1, tiles["latent" if latent else "decode"].rows)
        across = min(padded(group), tiles["prefill"].rows)
        self.in_prefill = self.in_decode if latent else Heads(tiles["prefill"].rows // across, across)
        self.workers = blocks(2 * launch.target.units, kv_heads * blocks(group, self.in_decode.heads))
        self.decoding = True
        self.tokens = 0
        self.most_items = 0
        self._captured = False
        self._device = launch.device
        self._allocate(capacity.max_tokens, capacity.max_requests, blocks(capacity.max_context, page_size))

    def _allocate(self, tokens: int, requests: int, pages: int) -> None:
        if self._captured:
            raise RuntimeError("This step is larger than the host said that any would be, and graphs are captured.")
        with torch.inference_mode(False), self._device:
            self.slots = torch.zeros(tokens, dtype=torch.int64)
            self.positions, self.requests = torch.zeros(2, padded(tokens, 4), dtype=torch.int32)
            """Of each token. Padding has position -1."""
            self.table = torch.zeros(requests + 1, pages, dtype=torch.int32)
            self.items = torch.zeros(2 * tokens + requests + self.workers + 1, 4, dtype=torch.int32)
            self.first_items = torch.zeros(tokens + 1, dtype=torch.int32)
            self.item_count = torch.zeros(1, dtype=torch.int32)

    def use(self) -> "TritonPlan":
        self._captured |= self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return self

    def update(self, batch: PagedBatch) -> None:
        tokens = len(batch.slots)
        requests, pages = batch.page_table.shape
        needed = (tokens, requests, pages)
        held = (len(self.slots), len(self.table) - 1, self.table.shape[1])
        if any(need > have for need, have in zip(needed, held, strict=True)):
            self._allocate(*map(max, needed, held))
        self.tokens = tokens
        self.decoding = tokens <= max(requests, FEW_TOKENS)
        if not tokens:
            return
        self.slots[:tokens] = batch.slots
        self.table[:requests, :pages] = batch.page_table
        # The padding counts as one more request.
        starts = pad(batch.query_starts.long(), (0, 1), value=tokens)
        index = torch.arange(tokens, device=self._device)
        owners = torch.searchsorted(starts[1:], index, right=True)
        positions = (pad(batch.context_lens, (0, 1))[owners] + index - starts[owners + 1]).clamp(min=-1)
        self.positions[:tokens] = positions
        self.requests[:tokens] = owners
        items = self._split(index, positions) if self.decoding else self._tile(starts, positions)
        self.items[: len(items)] = items
        self.most_items = len(items)

    def _keys(self, position: Tensor, count: Tensor | int) -> tuple[Tensor, Tensor]:
        start = (position - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(position)
        end = (position + count) * (position >= 0)
        return start, end.clamp(max=self.selects) if self.selects else end

    def _tile(self, starts: Tensor, positions: Tensor) -> Tensor:
        each = self.in_prefill.tokens
        owners, turns, _ = self._number((starts.diff() + each - 1) // each, len(positions) // each + len(starts))
        first = starts[owners] + turns * each
        count = (starts[owners + 1] - first).clamp(0, each)
        first = first.clamp(max=len(positions) - 1)
        return torch.stack([first, count, *self._keys(positions[first], count)], dim=1)

    def _split(self, index: Tensor, positions: Tensor) -> Tensor:
        start, end = self._keys(positions, 1)
        share = ((end - start).sum() // (self.workers * _LEAST_KEYS) + 1) * _LEAST_KEYS
        owners, turns, ends = self._number(((end - start + share - 1) // share).clamp(min=1), len(index) + self.workers)
        self.first_items[1 : len(ends) + 1] = ends
        start = start[owners] + turns * share
        return torch.stack([owners, torch.ones_like(owners), start, torch.minimum(start + share, end[owners])], dim=1)

    def _number(self, counts: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """Given each owner's count of items: each item's owner and its turn there, and where each owner's end."""
        ends = counts.cumsum(0)
        item = torch.arange(most, device=self._device)
        owners = torch.searchsorted(ends, item, right=True).clamp(max=len(counts) - 1)
        self.item_count.copy_(ends[-1:])
        return owners, item - (ends - counts)[owners], ends
