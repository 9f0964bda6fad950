"""SGLang's token pools, in memory that the system supplies only when a slot is first written."""

from typing import Any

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

    def get_contiguous_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        """For a transfer: each range's address, its bytes and those of a page. Each head is a range of its own."""
        heads = [head for layer in (*self.k_buffer, *self.v_buffer) for head in layer.unbind(1)]
        page_bytes = [head[: self.page_size].nbytes for head in heads]
        return [head.data_ptr() for head in heads], [head.nbytes for head in heads], page_bytes


class LatentPool(MLATokenToKVPool):
    """MLA's latents, with an indexer's keys in the same rows."""

    def _create_buffers(self) -> None:
        self.kv_buffer = _layers(self, 1, self.kv_cache_dim)


BY_KIND = {"mha": KeyValuePool, "mla": LatentPool}


def assign_slots(
    original: Any,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    batch_size: int,
) -> None:
    """Notes the slots that a burst or a drafter takes ahead. SGLang has only a compiled kernel for this."""
    slots_by_request = out_cache_loc.split_with_sizes((end_offset - start_offset).tolist())
    for row, start, slots in zip(req_pool_indices.tolist(), start_offset.tolist(), slots_by_request, strict=True):
        req_to_token[row, start : start + len(slots)] = slots


def last_slots(original: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang would choose its compiled kernel."""
    from sglang.srt.mem_cache.allocation import get_last_loc_torch

    return get_last_loc_torch(*args, **kwargs)


def reuse_first(free: Any, allocator: Any, free_index: Tensor) -> None:
    """SGLang hands out freed slots last, so the whole pool would become resident however little of it is needed."""
    if allocator.free_group is not None or allocator.need_sort:
        free(allocator, free_index)
    elif free_index.numel():
        allocator.free_pages = torch.cat((free_index, allocator.free_pages))
