"""How a kernel gets a tensor: as a named tuple of its pointer and every stride but the innermost, which is 1."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

View = TypeVar("View")


class RowView(NamedTuple):
    """[rows, columns]"""

    ptr: tl.tensor
    row_stride: int


class HeadView(NamedTuple):
    """[num_tokens, num_heads, head_dim]"""

    ptr: tl.tensor
    token_stride: int
    head_stride: int


class CacheView(NamedTuple):
    """[pages, rows in a page, num_kv_heads, head_dim]"""

    ptr: tl.tensor
    page_stride: int
    row_stride: int
    head_stride: int


def view(kind: Callable[..., View], tensor: Tensor) -> View:
    """The tensor as a view of this kind."""
    *strides, innermost = tensor.stride()
    if innermost != 1 and tensor.shape[-1] > 1:
        raise ValueError(f"The innermost stride of a {list(tensor.shape)} tensor is {innermost}, not 1.")
    return kind(tensor, *strides)


def optional_view(kind: Callable[..., View], tensor: Tensor | None) -> View | None:
    """Triton compiles a None into the kernel, so a test for it there costs nothing."""
    return None if tensor is None else view(kind, tensor)


@triton.jit
def row_ptr(tensor: RowView, row: tl.tensor) -> tl.tensor:
    """The start of each row. Offsets have 64 bits, here and below, since a tensor may have over 2 ** 31 elements."""
    return tensor.ptr + row.to(tl.int64) * tensor.row_stride


@triton.jit
def head_ptr(tensor: HeadView, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The first channel of each token's head."""
    return tensor.ptr + token.to(tl.int64) * tensor.token_stride + head.to(tl.int64) * tensor.head_stride


@triton.jit
def cache_ptr(cache: CacheView, page: tl.tensor, row_in_page: tl.tensor) -> tl.tensor:
    """The first head of each row."""
    return cache.ptr + page.to(tl.int64) * cache.page_stride + row_in_page.to(tl.int64) * cache.row_stride


@triton.jit
def paged_row_ptr(
    cache: CacheView, pages: tl.tensor, row: tl.tensor, mask: tl.tensor, PAGE_ROWS: tl.constexpr
) -> tl.tensor:
    """As `cache_ptr`, for rows that are numbered within a request. `pages` is its row of the page table."""
    page = tl.load(pages + row // PAGE_ROWS, mask, other=0)
    return cache_ptr(cache, page, row % PAGE_ROWS)
