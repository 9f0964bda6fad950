"""SGLang's token pools, in memory that the system supplies only when a slot is first written."""

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from torch import Tensor


def _layers(pool: MHATokenToKVPool | MLATokenToKVPool, heads: int, width: int) -> list[Tensor]:
    """[slots, heads, width] for each layer. With heads outside slots, a thread reads one contiguous range."""
    shape = (heads, pool.size + pool.page_size, width)
    return [torch.empty(shape, dtype=pool.store_dtype).transpose(0, 1) for _ in range(pool.layer_num)]


class KeyValuePool(MHATokenToKVPool):
    """The keys and values of ordinary attention."""

    def _create_buffers_normal(self) -> None:
        self.k_buffer = _layers(self, self.head_num, self.head_dim)
        self.v_buffer = _layers(self, self.head_num, self.v_head_dim)

    def _init_kv_copy_and_warmup(self) -> None:
        """SGLang moves rows only to straighten a tree of drafts, and ATOM's are a chain."""


class LatentPool(MLATokenToKVPool):
    """MLA's latents, with an indexer's keys in the same rows."""

    def _create_buffers(self) -> None:
        self.kv_buffer = _layers(self, 1, self.kv_cache_dim)


BY_KIND = {"mha": KeyValuePool, "mla": LatentPool}
