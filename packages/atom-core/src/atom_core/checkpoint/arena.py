"""Private memory for weights, in huge pages where the system grants them."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_CACHE_LINE = 64


class Arena:
    """Hands out uninitialized tensors from large slabs. A slab is freed with the last tensor in it."""

    def __init__(self) -> None:
        self._slab = self._free = torch.empty(0, dtype=torch.uint8)

    def rewind(self) -> None:
        """Hands out the latest slab again, whose pages are already there."""
        self._free = self._slab

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            # What is never touched of a slab costs nothing.
            slab = mmap.mmap(-1, max(size, _SLAB) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel built without them
                slab.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(slab, dtype=torch.uint8)
            self._slab = self._free = whole[-whole.data_ptr() % _HUGE_PAGE :]
        taken = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(tuple(shape))
