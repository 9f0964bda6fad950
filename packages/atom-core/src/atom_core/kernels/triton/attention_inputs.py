"""All that lies between the projection and attention, in one kernel: the heads' norms, RoPE and the cache write."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.arguments import HeadNorms
from atom_core.kernels.triton.common import cdiv, load_float, next_power_of_2, round_to
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.plan import TritonPlan
from atom_core.kernels.triton.small_floats import as_codes, store_cached
from atom_core.kernels.triton.views import CacheView, HeadView, cache_ptr, head_ptr, view

_TILE_ELEMENTS = 1024


class _Sizes(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_pairs: int
    interleaved: bool
    block_heads: int
    block_dim: int


@functools.cache
def _sizes(num_heads: int, num_kv_heads: int, head_dim: int, num_pairs: int, interleaved: bool) -> _Sizes:
    block_dim = next_power_of_2(head_dim)
    block_heads = max(1, _TILE_ELEMENTS // block_dim)
    return _Sizes(num_heads, num_kv_heads, head_dim, num_pairs, interleaved, block_heads, block_dim)


@triton.jit
def _normalize_and_rotate(
    x: HeadView,
    head: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor | None,
    epsilon: tl.tensor,
    cos_sin: HeadView | None,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """These heads of this program's token, in place. Also returns them. Each channel loads its partner in RoPE too."""
    token = tl.program_id(0)
    channel = tl.arange(0, SIZES.block_dim)[None, :]
    is_rotated = channel < 2 * SIZES.num_pairs
    if SIZES.interleaved:
        is_second = channel % 2 == 1
        pair = channel // 2
        partner = channel ^ 1
    else:
        is_second = channel >= SIZES.num_pairs
        pair = tl.where(is_second, channel - SIZES.num_pairs, channel)
        partner = tl.where(is_second, pair, channel + SIZES.num_pairs)

    rows = head_ptr(x, token, head)
    own = load_float(rows + channel, mask)
    other = load_float(rows + partner, mask & is_rotated)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / SIZES.head_dim + epsilon)
        own *= factor * load_float(weight + channel, channel < SIZES.head_dim)
        other *= factor * load_float(weight + partner, is_rotated)
    if cos_sin is not None:
        cosines = cos_sin.ptr + token.to(tl.int64) * cos_sin.token_stride + pair
        cos = load_float(cosines, is_rotated)
        sin = load_float(cosines + cos_sin.head_stride, is_rotated)
        own = tl.where(is_rotated, own * cos + other * tl.where(is_second, sin, -sin), own)
    result = round_to(own, rows.dtype.element_ty)
    tl.debug_barrier()  # every thread has read its partners
    tl.store(rows + channel, result, mask)
    return result.to(tl.float32)


@triton.jit(do_not_specialize=["num_slots"])
def _rope_and_cache(
    queries: HeadView,
    keys: HeadView,
    values: HeadView,
    query_weight: tl.tensor | None,
    key_weight: tl.tensor | None,
    epsilon: tl.tensor,
    cos_sin: HeadView | None,
    key_cache: CacheView,
    value_cache: CacheView,
    slots: tl.tensor,
    num_slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of query heads and then blocks of KV heads)."""
    QUERY_BLOCKS: tl.constexpr = (SIZES.num_heads + SIZES.block_heads - 1) // SIZES.block_heads
    block = tl.program_id(1)
    head_in_block = tl.arange(0, SIZES.block_heads)[:, None]
    channel = tl.arange(0, SIZES.block_dim)[None, :]
    if block < QUERY_BLOCKS:
        head = block * SIZES.block_heads + head_in_block
        mask = (head < SIZES.num_heads) & (channel < SIZES.head_dim)
        _normalize_and_rotate(queries, head, mask, query_weight, epsilon, cos_sin, SIZES)
    else:
        head = (block - QUERY_BLOCKS) * SIZES.block_heads + head_in_block
        mask = (head < SIZES.num_kv_heads) & (channel < SIZES.head_dim)
        key = _normalize_and_rotate(keys, head, mask, key_weight, epsilon, cos_sin, SIZES)
        value = load_float(head_ptr(values, tl.program_id(0), head) + channel, mask)
        slot = tl.load(slots + tl.program_id(0))
        is_kept = mask & (slot >= 0) & (slot < num_slots)
        page = slot // PAGE_SIZE
        row = slot % PAGE_SIZE
        wide_head = head.to(tl.int64)
        store_cached(cache_ptr(key_cache, page, row) + wide_head * key_cache.head_stride + channel, key, is_kept)
        store_cached(cache_ptr(value_cache, page, row) + wide_head * value_cache.head_stride + channel, value, is_kept)


def rope_and_cache(
    launch: Launcher,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    norms: HeadNorms | None,
    cos_sin: Tensor | None,
    interleaved: bool,
    key_cache: Tensor,
    value_cache: Tensor,
    plan: TritonPlan,
) -> None:
    """`Kernels.rope_and_cache`."""
    num_tokens, num_heads, head_dim = queries.shape
    num_pages, _, num_kv_heads, _ = key_cache.shape
    sizes = _sizes(num_heads, num_kv_heads, head_dim, 0 if cos_sin is None else cos_sin.shape[2], interleaved)
    launch(
        _rope_and_cache,
        grid=(num_tokens, cdiv(num_heads, sizes.block_heads) + cdiv(num_kv_heads, sizes.block_heads)),
        queries=view(HeadView, queries),
        keys=view(HeadView, keys),
        values=view(HeadView, values),
        query_weight=norms.queries if norms else None,
        key_weight=norms.keys if norms else None,
        epsilon=float(norms.epsilon) if norms else 0.0,
        cos_sin=None if cos_sin is None else view(HeadView, cos_sin),
        key_cache=view(CacheView, as_codes(key_cache)),
        value_cache=view(CacheView, as_codes(value_cache)),
        slots=plan.slots,
        num_slots=num_pages * plan.page_size,
        PAGE_SIZE=plan.page_size,
        SIZES=sizes,
    )


@triton.jit(do_not_specialize=["num_slots"])
def _rope_and_cache_latents(
    queries: HeadView,
    rows: HeadView,
    weight: tl.tensor,
    epsilon: tl.tensor,
    cos_sin: HeadView,
    cache: CacheView,
    slots: tl.tensor,
    num_slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of query heads and then one for the row). ROTARY and LATENT are _Sizes."""
    rotary_mask = tl.arange(0, ROTARY.block_dim)[None, :] < ROTARY.head_dim
    if tl.program_id(1) < tl.num_programs(1) - 1:
        head = tl.program_id(1) * ROTARY.block_heads + tl.arange(0, ROTARY.block_heads)[:, None]
        _normalize_and_rotate(queries, head, (head < ROTARY.num_heads) & rotary_mask, None, epsilon, cos_sin, ROTARY)
    else:
        only_head = tl.zeros((1, 1), tl.int32)
        channel = tl.arange(0, LATENT.block_dim)[None, :]
        latent = _normalize_and_rotate(rows, only_head, channel < LATENT.head_dim, weight, epsilon, None, LATENT)
        shared_keys = HeadView(rows.ptr + LATENT.head_dim, rows.token_stride, rows.head_stride)
        key = _normalize_and_rotate(shared_keys, only_head, rotary_mask, None, epsilon, cos_sin, ROTARY)
        slot = tl.load(slots + tl.program_id(0))
        is_kept = (slot >= 0) & (slot < num_slots)
        cache_row = cache_ptr(cache, slot // PAGE_SIZE, slot % PAGE_SIZE)
        store_cached(cache_row + channel, latent, is_kept & (channel < LATENT.head_dim))
        store_cached(cache_row + LATENT.head_dim + tl.arange(0, ROTARY.block_dim)[None, :], key, is_kept & rotary_mask)


def rope_and_cache_latents(
    launch: Launcher,
    queries: Tensor,
    rows: Tensor,
    weight: Tensor,
    epsilon: float,
    cos_sin: Tensor,
    interleaved: bool,
    cache: Tensor,
    plan: TritonPlan,
) -> None:
    """`Kernels.rope_and_cache_latents`."""
    num_tokens, num_heads, rope_dim = queries.shape
    rotary = _sizes(num_heads, 1, rope_dim, cos_sin.shape[2], interleaved)
    launch(
        _rope_and_cache_latents,
        grid=(num_tokens, cdiv(num_heads, rotary.block_heads) + 1),
        queries=view(HeadView, queries),
        rows=view(HeadView, rows),
        weight=weight,
        epsilon=float(epsilon),
        cos_sin=view(HeadView, cos_sin),
        cache=view(CacheView, as_codes(cache)),
        slots=plan.slots,
        num_slots=cache.shape[0] * plan.page_size,
        PAGE_SIZE=plan.page_size,
        ROTARY=rotary,
        LATENT=_sizes(1, 1, weight.shape[0], num_pairs=0, interleaved=False),
    )
