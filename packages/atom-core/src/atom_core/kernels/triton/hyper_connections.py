"""Manifold-constrained hyper-connections (Xie et al., 2025). The residual's HC_MULT copies take the place of heads."""

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.arguments import HyperConnectionWeights
from atom_core.kernels.triton.common import NEG_INF, cdiv, load_float, next_power_of_2, store_float
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.views import HeadView, RowView, head_ptr, optional_view, row_ptr, view

_MAX_BLOCK_DIM = 1024
# The entries of HyperConnectionWeights.scales.
_PRE = tl.constexpr(0)
_POST = tl.constexpr(1)
_RESIDUAL = tl.constexpr(2)


@triton.jit
def _load_logits(
    logits: tl.tensor, base: tl.tensor, scale: tl.tensor, inverse_rms: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Some of a token's logits, as if the residual had been normalized first, with their scale and bias."""
    normalized = load_float(logits + index, mask) * inverse_rms
    return normalized * tl.load(scale).to(tl.float32) + load_float(base + index, mask)


@triton.jit
def _sinkhorn(logits: tl.tensor, mask: tl.tensor, epsilon: tl.tensor, NUM_ITERS: tl.constexpr) -> tl.tensor:
    """A matrix whose rows and columns each sum to about 1. A softmax is the first pass over the rows."""
    matrix = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    matrix = tl.where(mask, matrix / tl.sum(matrix, axis=1, keep_dims=True) + epsilon, 0.0)
    matrix /= tl.sum(matrix, axis=0, keep_dims=True) + epsilon
    for _ in range(NUM_ITERS - 1):
        matrix /= tl.sum(matrix, axis=1, keep_dims=True) + epsilon
        matrix /= tl.sum(matrix, axis=0, keep_dims=True) + epsilon
    return matrix


@triton.jit
def _hc_pre(
    out: RowView,
    mixing: RowView | None,
    residual: HeadView,
    logits: RowView,
    base: tl.tensor,
    scales: tl.tensor,
    norm_epsilon: tl.tensor,
    epsilon: tl.tensor,
    SINKHORN_ITERS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_COPIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Grid: (tokens,). It reads the residual twice: for its RMS, and to blend its copies."""
    token = tl.program_id(0)
    copy = tl.arange(0, BLOCK_COPIES)[:, None]
    squares = tl.zeros((BLOCK_COPIES, BLOCK_DIM), tl.float32)
    for first_channel in range(0, HIDDEN_SIZE, BLOCK_DIM):
        channel = (first_channel + tl.arange(0, BLOCK_DIM))[None, :]
        value = load_float(head_ptr(residual, token, copy) + channel, (copy < HC_MULT) & (channel < HIDDEN_SIZE))
        squares += value * value
    inverse_rms = tl.rsqrt(tl.sum(squares) / (HC_MULT * HIDDEN_SIZE) + norm_epsilon)

    token_logits = row_ptr(logits, token)
    copy_mask = copy < HC_MULT
    pre = tl.sigmoid(_load_logits(token_logits, base, scales + _PRE, inverse_rms, copy, copy_mask)) + epsilon
    for first_channel in range(0, HIDDEN_SIZE, BLOCK_DIM):
        channel = (first_channel + tl.arange(0, BLOCK_DIM))[None, :]
        value = load_float(head_ptr(residual, token, copy) + channel, copy_mask & (channel < HIDDEN_SIZE))
        store_float(row_ptr(out, token) + channel, tl.sum(value * pre, axis=0, keep_dims=True), channel < HIDDEN_SIZE)

    if mixing is not None:
        # `mixing` is laid out as the logits are, less the first HC_MULT.
        token_mixing = row_ptr(mixing, token)
        post_logits = _load_logits(token_logits, base, scales + _POST, inverse_rms, HC_MULT + copy, copy_mask)
        store_float(token_mixing + copy, 2 * tl.sigmoid(post_logits), copy_mask)

        target_copy = tl.arange(0, BLOCK_COPIES)[None, :]
        index = HC_MULT + copy * HC_MULT + target_copy
        mask = copy_mask & (target_copy < HC_MULT)
        pair_logits = _load_logits(token_logits, base, scales + _RESIDUAL, inverse_rms, HC_MULT + index, mask)
        pair_logits = tl.where(target_copy < HC_MULT, pair_logits, NEG_INF)
        store_float(token_mixing + index, _sinkhorn(pair_logits, mask, epsilon, SINKHORN_ITERS), mask)


def hc_pre(
    launch: Launcher,
    out: Tensor,
    mixing: Tensor | None,
    residual: Tensor,
    logits: Tensor,
    weights: HyperConnectionWeights,
) -> None:
    """`Kernels.hc_pre`."""
    num_tokens, hc_mult, hidden_size = residual.shape
    launch(
        _hc_pre,
        grid=(num_tokens,),
        num_warps=8,
        out=view(RowView, out),
        mixing=optional_view(RowView, mixing),
        residual=view(HeadView, residual),
        logits=view(RowView, logits),
        base=weights.base,
        scales=weights.scales,
        norm_epsilon=weights.norm_epsilon,
        epsilon=weights.epsilon,
        SINKHORN_ITERS=weights.sinkhorn_iters,
        HC_MULT=hc_mult,
        HIDDEN_SIZE=hidden_size,
        BLOCK_COPIES=next_power_of_2(hc_mult),
        BLOCK_DIM=min(next_power_of_2(hidden_size), _MAX_BLOCK_DIM),
    )


@triton.jit
def _hc_post(
    residual: HeadView,
    update: RowView,
    mixing: RowView,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_COPIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of channels). A tile holds all the copies, so it can work in place."""
    token = tl.program_id(0)
    copy = tl.arange(0, BLOCK_COPIES)[:, None]
    channel = (tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM))[None, :]
    copy_mask = copy < HC_MULT
    token_mixing = row_ptr(mixing, token)
    post = load_float(token_mixing + copy, copy_mask)
    channel_mask = channel < HIDDEN_SIZE
    acc = post * load_float(row_ptr(update, token) + channel, channel_mask)
    for source in tl.static_range(HC_MULT):
        weight = load_float(token_mixing + (source + 1) * HC_MULT + copy, copy_mask)
        source_ptr = residual.ptr + token.to(tl.int64) * residual.token_stride + source * residual.head_stride
        acc += weight * load_float(source_ptr + channel, channel_mask)
    tl.debug_barrier()  # every thread has read the old copies
    store_float(head_ptr(residual, token, copy) + channel, acc, copy_mask & channel_mask)


def hc_post(launch: Launcher, residual: Tensor, update: Tensor, mixing: Tensor) -> None:
    """`Kernels.hc_post`."""
    num_tokens, hc_mult, hidden_size = residual.shape
    block_dim = min(next_power_of_2(hidden_size), _MAX_BLOCK_DIM)
    launch(
        _hc_post,
        grid=(num_tokens, cdiv(hidden_size, block_dim)),
        residual=view(HeadView, residual),
        update=view(RowView, update),
        mixing=view(RowView, mixing),
        HC_MULT=hc_mult,
        HIDDEN_SIZE=hidden_size,
        BLOCK_COPIES=next_power_of_2(hc_mult),
        BLOCK_DIM=block_dim,
    )
