"""Manifold-constrained hyper-connections (Xie et al., 2025), as DeepSeek-V4 has them."""

import torch
from torch import Tensor

from atom_core.kernels.arguments import HyperConnectionWeights


def hc_pre(
    out: Tensor, mixing: Tensor | None, residual: Tensor, logits: Tensor, weights: HyperConnectionWeights
) -> None:
    """`Kernels.hc_pre`."""
    hc_mult = residual.shape[1]
    residual = residual.float()
    inverse_rms = (residual.square().mean((1, 2)) + weights.norm_epsilon).rsqrt()[:, None]
    kind_of_logit = (torch.arange(logits.shape[1], device=out.device) // hc_mult).clamp(max=2)  # pre, post, residual
    logits = logits.float() * inverse_rms * weights.scales[kind_of_logit] + weights.base

    pre = logits[:, :hc_mult, None].sigmoid() + weights.epsilon
    out.copy_((pre * residual).sum(1))
    if mixing is not None:
        post = 2 * logits[:, hc_mult : 2 * hc_mult].sigmoid()
        pair_logits = logits[:, 2 * hc_mult :].unflatten(1, (hc_mult, hc_mult))
        pairs = _sinkhorn(pair_logits, weights.epsilon, weights.sinkhorn_iters)
        mixing.copy_(torch.cat([post, pairs.flatten(1)], dim=1))


def _sinkhorn(logits: Tensor, epsilon: float, num_iters: int) -> Tensor:
    """Matrices whose rows and columns each sum to about 1. A softmax is the first pass over the rows."""
    matrix = logits.softmax(-1) + epsilon
    matrix = matrix / (matrix.sum(-2, keepdim=True) + epsilon)
    for _ in range(num_iters - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + epsilon)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + epsilon)
    return matrix


def hc_post(residual: Tensor, update: Tensor, mixing: Tensor) -> None:
    """`Kernels.hc_post`."""
    sources = torch.cat([update[:, None], residual], dim=1).float()
    weights = mixing.float().unflatten(1, (sources.shape[1], -1))
    residual.copy_(weights.mT @ sources)
