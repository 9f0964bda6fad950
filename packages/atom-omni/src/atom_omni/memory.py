"""Gives the pages of mapped weights back."""

import ctypes
import mmap

import numpy as np
from torch import Tensor

_LIBC = ctypes.CDLL(None)
# The top bits of an entry of pagemap say whether the page is a file's, is swapped, and is present.
_FIRST_FLAG = 61
_IN_A_FILE = 1


def is_borrowed(tensor: Tensor) -> bool:
    """Whether it is one piece of what a reader made, such as a mapped file. torch resizes only memory of its own."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.untyped_storage().resizable()


def give_back(weight: Tensor) -> None:
    """Frees a weight's pages if they can be read from their file again. A mapping would keep them to its end."""
    if is_borrowed(weight) and (pages := _own_pages(weight)) and not _has_private_pages(pages):
        start = ctypes.c_void_p(pages.start * mmap.PAGESIZE)
        _LIBC.madvise(start, ctypes.c_size_t(len(pages) * mmap.PAGESIZE), mmap.MADV_DONTNEED)  # may be refused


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
