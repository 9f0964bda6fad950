"""The host pool, through which pages pass on their way to and from the disk. SGLang's own needs a GPU's kernels."""

import mmap
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.runtime_context import get_memory
from torch import Tensor


class StagingPool(HostKVCache):
    """A page has memory only while it is on its way. Its bytes are in SGLang's `page_first` order.

    That is the keys [page_size, layers, heads, width] and then the values, or else the latents alone.
    """

    def __init__(self, device_pool: Any, page_size: int, max_tokens: int, label: str) -> None:
        is_latent = isinstance(device_pool, MLATokenToKVPool)
        parts = [device_pool.kv_buffer] if is_latent else [device_pool.k_buffer, device_pool.v_buffer]
        self._parts: list[list[Tensor]] = [[layer.view(torch.uint8) for layer in part] for part in parts]
        self._pages: dict[int, Tensor] = {}
        self.device_pool = device_pool
        self.layer_num = device_pool.layer_num
        self.kv_buffer = None
        super().__init__(
            dtype=device_pool.store_dtype,
            device_capacity_tokens=min(device_pool.size, max_tokens),
            size_per_token=self.get_size_per_token(),
            start_layer=device_pool.start_layer,
            end_layer=device_pool.end_layer,
            host_to_device_ratio=get_memory().hicache_ratio,
            host_size=0,
            page_size=page_size,
            layout="page_first",
            pin_memory=False,
            device="cpu",
            pool_label=label,
            is_dummy=True,  # which allocates nothing
        )

    def get_size_per_token(self) -> int:
        return sum(layer[0].numel() for part in self._parts for layer in part)

    def init_kv_buffer(self) -> None:
        """There is none."""

    def get_dummy_flat_data_page(self) -> Tensor:
        """A mapping of its own, which goes back to the system when the page is dropped. The heap would keep it."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        return torch.frombuffer(mmap.mmap(-1, self.page_size * self.size_per_token, flags), dtype=torch.uint8)

    def get_data_page(self, index: Any, flat: bool = True) -> Tensor:
        return self._pages[int(index)]

    def set_from_flat_data_page(self, index: Any, data_page: Tensor) -> None:
        self._pages[int(index)] = data_page

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, io_backend: str
    ) -> None:
        for index, slots in self._by_page(host_indices, device_indices):
            page = self._pages[index] = self.get_dummy_flat_data_page()
            for staged, layers in zip(self._split(page), self._parts, strict=True):
                torch.stack([layer[slots] for layer in layers], dim=1, out=staged)

    def load_to_device_per_layer(
        self,
        device_pool: Any,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str,
        *,
        is_draft: bool = False,
    ) -> None:
        """All layers come with the first, since no step runs meanwhile."""
        if layer_id > 0:
            return
        for index, slots in self._by_page(host_indices, device_indices):
            for staged, layers in zip(self._split(self._pages[index]), self._parts, strict=True):
                for layer, rows in zip(layers, staged.unbind(1), strict=True):
                    layer[slots] = rows

    def free(self, indices: Tensor) -> int:
        for index in indices[indices % self.page_size == 0].tolist():
            self._pages.pop(index, None)
        return int(super().free(indices))

    def clear(self) -> None:
        self._pages.clear()
        super().clear()

    def _by_page(self, host_indices: Tensor, device_indices: Tensor) -> list[tuple[int, slice]]:
        """Each page's first index here, and its slots in the cache."""
        both = torch.stack([host_indices, device_indices]).view(2, -1, self.page_size)
        assert (both % self.page_size == torch.arange(self.page_size)).all(), "SGLang moves only whole pages"
        indices, starts = both[..., 0].tolist()
        return [(index, slice(start, start + self.page_size)) for index, start in zip(indices, starts, strict=True)]

    def _split(self, page: Tensor) -> list[Tensor]:
        """[page_size, layers, heads, bytes] for each part."""
        shapes = [torch.Size([self.page_size, len(part), *part[0].shape[1:]]) for part in self._parts]
        pieces = page.split_with_sizes([shape.numel() for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
