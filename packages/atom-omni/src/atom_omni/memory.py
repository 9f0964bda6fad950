"""Advice to Linux about the pages under tensors."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
from torch import Tensor

_LIBC = ctypes.CDLL(None)
_WORTH_HUGE_PAGES = 4 << 20
# The top bits of an entry of pagemap say whether the page is a file's, is swapped, and is present.
_FIRST_FLAG = 61
_IN_A_FILE = 1


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A large activation gets new pages each time, and faulting in small ones takes longer than a norm does."""
    tensor = like.new_empty(tuple(shape))
    if tensor.is_cpu and tensor.nbytes >= _WORTH_HUGE_PAGES:
        _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def is_borrowed(tensor: Tensor) -> bool:
    """Whether it is one piece of what a reader made, such as a mapped file. torch resizes only memory of its own."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.untyped_storage().resizable()


def give_back(weight: Tensor) -> None:
    """Frees a weight's pages if they can be read from their file again. A mapping would keep them to its end."""
    if is_borrowed(weight) and not _has_private_pages(_own_pages(weight)):
        _advise(weight, mmap.MADV_DONTNEED)


def _own_pages(tensor: Tensor) -> range:
    """The numbers of those that hold nothing else."""
    return range(-(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE)


def _has_private_pages(pages: range) -> bool:
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(8 * pages.start)
            entries = np.frombuffer(pagemap.read(8 * len(pages)), dtype=np.uint64)
    except OSError:
        return True
    flags = entries >> np.uint64(_FIRST_FLAG)
    return bool(((flags != 0) & (flags & np.uint64(_IN_A_FILE) == 0)).any())


def _advise(tensor: Tensor, advice: int) -> None:
    """Advice that is refused costs only time or memory."""
    if pages := _own_pages(tensor):
        _LIBC.madvise(ctypes.c_void_p(pages.start * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE), advice)
