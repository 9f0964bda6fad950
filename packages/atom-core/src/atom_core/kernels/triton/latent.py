"""Expanded MLA, for prompts: each head's keys and values are made from the latents, and meet plain attention.

At DeepSeek's sizes a query and a key then cost 320 multiply-adds, where absorbed ones cost 1,088. The workspace is
bounded, so the plan leaves absorbed any request whose context does not fit beside the others'.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.triton.attention import unpaged_attention
from atom_core.kernels.triton.common import cdiv, store_float
from atom_core.kernels.triton.inputs import inputs_for, load_input_tile
from atom_core.kernels.triton.items import (
    EXPANDED_BLOCK,
    FIRST_TOKEN,
    ITEM_COLUMNS,
    KEY_END,
    KEY_START,
    BatchView,
    Expansion,
)
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.plan import SPARE_EXPANDED_ROWS, TritonPlan
from atom_core.kernels.triton.small_floats import as_codes, widened
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import CacheView, HeadView, RowView, head_ptr, paged_row_ptr, row_ptr, view
from atom_core.kernels.triton.weights import (
    MatrixView,
    add_matmul,
    dot_dtype,
    matrix_view,
    triton_dtype,
    weight_layout,
)


@triton.jit
def _expand(
    out: HeadView,
    cache: CacheView,
    matrix: MatrixView,
    expansion: Expansion,
    batch: BatchView,
    PAGE_SIZE: tl.constexpr,
    SHAPE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (blocks of a head's features, heads, workers). A head's row of `out` is its key, and then its value."""
    FEATURES: tl.constexpr = SHAPE.qk_nope_head_dim + SHAPE.v_head_dim
    dtype: tl.constexpr = out.ptr.dtype.element_ty
    feature = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    head = tl.program_id(1)
    row = head * FEATURES + feature
    for item in range(tl.program_id(2), tl.load(expansion.key_blocks.length), tl.num_programs(2)):
        entry = expansion.key_blocks.rows + ITEM_COLUMNS * item
        request = tl.load(batch.request_ids + tl.load(entry + FIRST_TOKEN))
        key = (tl.load(entry + KEY_START) + tl.arange(0, BLOCK_M))[None, :]
        key_mask = key < tl.load(entry + KEY_END)
        latents = paged_row_ptr(cache, row_ptr(batch.page_table, request), key, key_mask, PAGE_SIZE)
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for first_column in range(0, SHAPE.kv_lora_rank, BLOCK_K):
            inputs = widened(load_input_tile(latents, key_mask, first_column, LAYOUT, BLOCK_K), dtype, NATIVE_FP8)
            acc = add_matmul(acc, matrix, row, feature < FEATURES, first_column, inputs, None, LAYOUT, DOT_DTYPE)

        out_rows = head_ptr(out, tl.load(expansion.first_rows + request) + key, head) + feature
        is_key = feature < SHAPE.qk_nope_head_dim
        store_float(out_rows, acc, key_mask & is_key)
        store_float(out_rows + SHAPE.qk_rope_head_dim, acc, key_mask & ~is_key & (feature < FEATURES))
        rope_mask = key_mask & (feature < SHAPE.qk_rope_head_dim)
        rotated = widened(tl.load(latents + SHAPE.kv_lora_rank + feature, rope_mask, other=0), dtype, NATIVE_FP8)
        tl.store(out_rows + SHAPE.qk_nope_head_dim, rotated, rope_mask)


def expand(
    launch: Launcher, cache: Tensor, kv_b_proj: Matrix, plan: TritonPlan, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The keys and the values [rows, num_heads, head_dim] of the requests that the plan chose, end to end."""
    shape = plan.latent
    assert shape
    k_dim = shape.qk_nope_head_dim + shape.qk_rope_head_dim
    num_rows = plan.max_expanded_rows + SPARE_EXPANDED_ROWS
    rows = launch.scratch("expanded", num_rows, shape.num_heads, k_dim + shape.v_head_dim, dtype=dtype)
    dtype = dot_dtype(rows, kv_b_proj)
    tile = launch.tile(TileKind.MATMUL, dtype)
    block_k = inputs_for(launch, cache[..., : shape.kv_lora_rank], kv_b_proj, tile, may_round=False).block_k
    num_blocks = cdiv(max(shape.qk_nope_head_dim + shape.v_head_dim, shape.qk_rope_head_dim), tile.block_n)
    launch(
        _expand,
        grid=(num_blocks, shape.num_heads, cdiv(2 * launch.target.num_sms, num_blocks * shape.num_heads)),
        tile=tile,
        out=view(HeadView, rows),
        cache=view(CacheView, as_codes(cache)),
        matrix=matrix_view(kv_b_proj),
        expansion=plan.expansion,
        batch=plan.batch_view(),
        PAGE_SIZE=plan.page_size,
        SHAPE=shape,
        NATIVE_FP8=launch.target.has_fp8,
        LAYOUT=weight_layout(kv_b_proj, block_k, launch.target.has_fp8),
        DOT_DTYPE=triton_dtype(dtype),
        BLOCK_M=EXPANDED_BLOCK,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
    )
    return rows[..., :k_dim], rows[..., k_dim:]


def attend(
    launch: Launcher, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: TritonPlan, scale: float
) -> None:
    """To what `expand` gave. The other requests' rows of `out` are left alone."""
    unpaged_attention(
        launch,
        out,
        queries,
        keys,
        values,
        scale,
        items=plan.expansion.tiles,
        max_items=plan.max_expanded_tiles,
        tile_tokens=EXPANDED_BLOCK,
        batch=plan.batch_view()._replace(page_table=RowView(plan.expansion.first_rows, row_stride=1)),
    )
