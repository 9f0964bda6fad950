import torch
from torch import Tensor

from atom_core.kernels.interface import HyperConnectionWeights


def hc_pre(
    out: Tensor, mixing: Tensor | None, streams: Tensor, logits: Tensor, weights: HyperConnectionWeights
) -> None:
    wide = streams.float()
    n = streams.shape[1]
    epsilon = weights.epsilon
    norm = (wide.square().mean((1, 2)) + weights.norm_epsilon).rsqrt()[:, None]
    scales = weights.scales[(torch.arange(logits.shape[1], device=out.device) // n).clamp(max=2)]
    mix = logits.float() * norm * scales + weights.base
    out.copy_(((mix[:, :n, None].sigmoid() + epsilon) * wide).sum(1))
    if mixing is not None:
        matrix = mix[:, 2 * n :].unflatten(1, (n, n)).softmax(2) + epsilon
        for axis in [1, *[2, 1] * (weights.sinkhorn_iters - 1)]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + epsilon)
        mixing.copy_(torch.cat([2 * mix[:, n : 2 * n].sigmoid(), matrix.flatten(1)], dim=1))


def hc_post(streams: Tensor, update: Tensor, mixing: Tensor) -> None:
    sources = torch.cat([update[:, None], streams], dim=1).float()
    streams.copy_(mixing.float().unflatten(1, (sources.shape[1], -1)).mT @ sources)
