"""What a model asks its host to allocate."""

from dataclasses import dataclass
from typing import Literal

import torch

FP8 = torch.float8_e4m3fn
"""The dtype of an 8-bit cache."""
FP8_CACHE_NAMES = ("fp8", "fp8_e4m3")
"""What hosts call it."""


@dataclass(frozen=True)
class CacheSpec:
    """One layer's paged cache.

    The host binds one `[pages, page_size, num_kv_heads, width]` tensor for each width, with any page size and any
    strides but the last. State is not paged: it gets one `[slots, width]` tensor for each width.
    """

    kind: Literal["kv", "latent", "state", "cross"]
    num_kv_heads: int
    widths: tuple[int, ...]
    """Of a key and a value, of one latent that all heads share, or of a convolution's and a recurrence's state."""
    dtype: torch.dtype
    window: int | None = None
    """A token sees this many tokens, itself included. The host may free the pages behind them."""
    tokens_per_row: int = 1
    """Above 1, a page has that many times fewer rows, and its size must be a multiple."""
    length: int = 0
    """The rows of each request in a cache of the kind "cross", which holds a recording and not the tokens."""

    @property
    def row_bytes(self) -> int:
        return self.num_kv_heads * sum(self.widths) * self.dtype.itemsize

    @property
    def bytes_per_token(self) -> int:
        return 0 if self.kind in ("state", "cross") else -(-self.row_bytes // self.tokens_per_row)

    @property
    def bytes_per_request(self) -> int:
        """What it takes whatever the request's length."""
        return self.row_bytes * (1 if self.kind == "state" else self.length)
