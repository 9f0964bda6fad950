"""Products with weights as they are stored. M counts tokens, N a matrix's rows, and K its columns."""

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.triton.common import MIN_DOT_SIZE, cdiv, dot, next_power_of_2, store_float
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import Tile, TileKind
from atom_core.kernels.triton.views import HeadView, head_ptr, view
from atom_core.kernels.triton.weights import (
    MatrixView,
    dot_dtype,
    load_bias_tile,
    load_weight_tile,
    matrix_view,
    triton_dtype,
    weight_layout,
)

_FEW_TOKENS = 32


def block_k_for(tile: Tile, in_features: int) -> int:
    """The tile's `block_k`, or less for a narrow matrix."""
    return min(tile.block_k, next_power_of_2(in_features, 32))


@triton.jit
def load_input_tile(
    tokens: tl.tensor, token_mask: tl.tensor, first_column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Activations [BLOCK_K, tokens], from pointers [1, tokens] to each token's first.

    They are transposed since weights are the left factor of a product. The right one wastes less on a few tokens.
    """
    column = (first_column + tl.arange(0, BLOCK_K))[:, None]
    return tl.load(tokens + column, token_mask & (column < LAYOUT.in_features), other=0.0)


@triton.jit(do_not_specialize=["num_tokens"])
def _product(
    out: HeadView,
    x: HeadView,
    matrix: MatrixView,
    num_tokens: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    ROWS_PER_HEAD: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (blocks of tokens, blocks of output features, heads). The accumulator is [BLOCK_N, BLOCK_M]."""
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    feature = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    head = tl.program_id(2)
    row = (head + 1) * ROWS_PER_HEAD - OUT_FEATURES + feature
    row_mask = feature < OUT_FEATURES
    token_mask = token < num_tokens

    acc = load_bias_tile(matrix, row, row_mask, LAYOUT, BLOCK_M)
    for first_column in range(0, LAYOUT.in_features, BLOCK_K):
        weights = load_weight_tile(matrix, row, row_mask, first_column, LAYOUT, BLOCK_K)
        inputs = load_input_tile(head_ptr(x, token, head), token_mask, first_column, LAYOUT, BLOCK_K)
        acc = dot(weights, inputs, acc, DOT_DTYPE)
    store_float(head_ptr(out, token, head) + feature, acc, token_mask & row_mask)


def product(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix) -> None:
    """out [num_tokens, num_heads, out_features] = x [num_tokens, num_heads, in_features] times each head's matrix.

    The heads share the matrix's rows equally, and each takes the last `out_features` of its share: in MLA's
    `kv_b_proj`, those that make values. A linear layer is the case of one head.
    """
    num_tokens, num_heads, out_features = out.shape
    dtype = dot_dtype(x, matrix)
    tile = launch.tile(TileKind.MATMUL_FEW_TOKENS if num_tokens <= _FEW_TOKENS else TileKind.MATMUL, dtype)
    block_k = block_k_for(tile, x.shape[-1])
    launch(
        _product,
        grid=(cdiv(num_tokens, tile.block_m), cdiv(out_features, tile.block_n), num_heads),
        tile=tile,
        out=view(HeadView, out),
        x=view(HeadView, x),
        matrix=matrix_view(matrix),
        num_tokens=num_tokens,
        OUT_FEATURES=out_features,
        ROWS_PER_HEAD=len(matrix.weight) // num_heads,
        LAYOUT=weight_layout(matrix, block_k),
        DOT_DTYPE=triton_dtype(dtype),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _absorb(
    out: HeadView,
    queries: HeadView,
    matrix: MatrixView,
    num_tokens: tl.tensor,
    NOPE_DIM: tl.constexpr,
    ROWS_PER_HEAD: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (blocks of tokens, blocks of the matrix's columns, heads). BLOCK_N covers NOPE_DIM, so there is no loop."""
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    first_column = tl.program_id(1) * BLOCK_K
    head = tl.program_id(2)
    channel = tl.arange(0, BLOCK_N)
    row = (head * ROWS_PER_HEAD + channel)[:, None]
    channel_mask = channel < NOPE_DIM
    weights = load_weight_tile(matrix, row, channel_mask[:, None], first_column, LAYOUT, BLOCK_K)

    query_ptrs = head_ptr(queries, token, head) + channel[None, :]
    token_mask = token < num_tokens
    query = tl.load(query_ptrs, token_mask & channel_mask[None, :], other=0.0)
    column = (first_column + tl.arange(0, BLOCK_K))[None, :]
    acc = dot(query, weights, tl.zeros((BLOCK_M, BLOCK_K), tl.float32), DOT_DTYPE)
    store_float(head_ptr(out, token, head) + column, acc, token_mask & (column < LAYOUT.in_features))


def absorb(launch: Launcher, out: Tensor, queries: Tensor, kv_b_proj: Matrix) -> None:
    """MLA's weight absorption (DeepSeek-V2): move queries into the space of the cached latents.

    out [num_tokens, num_heads, kv_lora_rank] = queries [num_tokens, num_heads, qk_nope_head_dim] times the transpose
    of the map that makes each head's keys, which is the first rows of its share of `kv_b_proj`.
    """
    num_tokens, num_heads, nope_dim = queries.shape
    block_m = 16 if num_tokens <= _FEW_TOKENS else 64
    block_k = 64
    launch(
        _absorb,
        grid=(cdiv(num_tokens, block_m), cdiv(out.shape[-1], block_k), num_heads),
        out=view(HeadView, out),
        queries=view(HeadView, queries),
        matrix=matrix_view(kv_b_proj),
        num_tokens=num_tokens,
        NOPE_DIM=nope_dim,
        ROWS_PER_HEAD=len(kv_b_proj.weight) // num_heads,
        LAYOUT=weight_layout(kv_b_proj, block_k),
        DOT_DTYPE=triton_dtype(dot_dtype(queries, kv_b_proj)),
        BLOCK_M=block_m,
        BLOCK_N=next_power_of_2(nope_dim, MIN_DOT_SIZE),
        BLOCK_K=block_k,
    )
