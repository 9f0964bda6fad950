"""What a model asks its host to allocate."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class CacheSpec:
    """One layer's paged cache.

    The host binds one `[pages, page_size, heads, width]` tensor for each width, with any page size and any strides
    but the last.
    """

    kind: Literal["kv", "latent"]
    heads: int
    widths: tuple[int, ...]
    """Of a key and a value, or of MLA's one latent."""
    dtype: torch.dtype
    window: int | None = None
    """A token sees this many tokens, itself included. The host may free the pages behind them."""

    @property
    def bytes_per_token(self) -> int:
        return self.heads * sum(self.widths) * self.dtype.itemsize
