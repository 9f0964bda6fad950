"""Private memory for weights."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_CACHE_LINE = 64
_LIBC = ctypes.CDLL(None, use_errno=True)


class Allocator(Protocol):
    """Hands out uninitialized tensors."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


class Arena:
    """Allocates from large slabs, in huge pages where the system grants them. A slab is freed with its last tensor."""

    _alignment = _CACHE_LINE
    _advice = mmap.MADV_HUGEPAGE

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
                slab.madvise(self._advice)
            whole = torch.frombuffer(slab, dtype=torch.uint8)
            self._slab = self._free = whole[-whole.data_ptr() % _HUGE_PAGE :]
        taken = self._free[:size]
        self._free = self._free[self.footprint(taken) :]
        return taken.view(dtype).view(tuple(shape))

    def footprint(self, tensor: Tensor) -> int:
        """The bytes that one of its tensors takes, with the padding after it."""
        return tensor.nbytes + -tensor.nbytes % self._alignment


class PagedArena(Arena):
    """Each tensor has pages of its own. They are small ones, since a huge page would bring its neighbours in too."""

    _alignment = mmap.PAGESIZE
    _advice = mmap.MADV_NOHUGEPAGE

    def discard(self, tensor: Tensor) -> None:
        """Gives a tensor's pages back. It keeps its address, and reads as zeros until it is written again."""
        if _LIBC.madvise(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), mmap.MADV_DONTNEED):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
