"""Per-request tables: token histories, sampling lists and pages. These replace methods, so they take `self`."""

from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor


def write_now(self: Any, index: int, start: int, x: Collection[float]) -> None:
    """vLLM stages writes to batch them into one GPU launch. With nothing staged, it never makes that launch."""
    if len(x):
        row = self.gpu.numpy().reshape(self.num_rows, -1)[index]
        row[start : start + len(x)] = x if isinstance(x, np.ndarray) else list(x)


def write_element_now(self: Any, index: int, x: float) -> None:
    """As `write_now`, for a row of one value."""
    write_now(self, index, 0, [x])


def gather_block_tables(
    self: Any,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """vLLM also blanks the pages behind a window. The core never reads those."""
    rows = idx_mapping.numpy()
    gathered = tuple(table[:num_reqs_padded] for table in out or self.input_block_tables)
    for source, target, lengths in zip(self.block_tables, gathered, self.num_blocks.np, strict=True):
        widest = lengths[rows].max(initial=0)
        pages = target.numpy()
        pages[: len(rows), :widest] = source.gpu.numpy()[rows, :widest]
        pages[len(rows) :] = 0
    return gathered


def compute_slot_mappings(
    self: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """[cache groups, tokens]: where each token's row of the cache is. Padding gets -1."""
    starts = query_start_loc.numpy()[: len(idx_mapping) + 1]
    rows = idx_mapping.numpy().repeat(starts[1:] - starts[:-1])
    mappings: Tensor = (self.slot_mappings if out is None else out)[:, :num_tokens_padded]
    for slots, table, page_size in zip(mappings.numpy(), self.block_tables, self.block_sizes, strict=True):
        page, offset = np.divmod(positions.numpy()[: len(rows)], page_size)
        slots[: len(rows)] = table.gpu.numpy()[rows, page].astype(np.int64) * page_size + offset
        slots[len(rows) :] = -1
    return mappings
