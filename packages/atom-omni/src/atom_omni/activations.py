"""Memory for large activations. malloc would map new pages for each, which takes longer than most layers do."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 256 << 10
_SLAB = 1 << 30


class _Slab:
    """Hands out its lowest gap that fits, so that no more of it is resident than has been in use at once."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._taken: dict[int, int] = {}  # the end of each piece, by its start
        self._advise(mmap.MADV_HUGEPAGE, range(size))

    def take(self, size: int) -> Tensor | None:
        """Bytes that are taken until their last view is gone."""
        start = next((gap.start for gap in self._gaps() if len(gap) >= size), None)
        if start is None:
            return None
        piece = np.frombuffer(self._memory, np.uint8, size, start)
        self._taken[start] = start + size + -size % mmap.PAGESIZE
        weakref.finalize(piece, self._taken.pop, start)
        return torch.from_numpy(piece)

    def offer_gaps(self) -> None:
        for gap in filter(None, self._gaps()):
            self._advise(mmap.MADV_FREE, gap)

    def _gaps(self) -> Iterator[range]:
        start = 0
        for first, end in sorted(self._taken.copy().items()):  # any thread may free a piece meanwhile
            yield range(start, first)
            start = end
        yield range(start, len(self._memory))

    def _advise(self, advice: int, where: range) -> None:
        with contextlib.suppress(OSError):  # a kernel built without it
            self._memory.madvise(advice, where.start, len(where))


_slabs: list[_Slab] = []
_lock = threading.Lock()


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty(shape)`."""
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size < _SMALLEST:
        return like.new_empty(tuple(shape))
    with _lock:
        while (piece := next((one for slab in _slabs if (one := slab.take(size)) is not None), None)) is None:
            _slabs.append(_Slab(math.ceil(size / _SLAB) * _SLAB))
    return piece.view(like.dtype).view(tuple(shape))


def offer_unused() -> None:
    """Lets the system take the pages that no activation is in, if it runs short. Until then they are used again."""
    with _lock:
        for slab in _slabs:
            slab.offer_gaps()
