"""What a model asks its host to allocate."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KVCacheSpec:
    """One layer's paged keys and values.

    The host binds each as `[pages, page_size, heads, width]`, with any page size and any strides but the last.
    """

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int | None = None
    """A token sees this many tokens, itself included. The host may free the pages behind them."""

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize
