"""Rounds weights to integers in groups, with a search for each group's scale."""

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.matrix import GROUP


def quantize(values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
    """`Kernels.quantize`. Tries nine scales that put a group's largest weight near the lowest level.

    Each is refitted by least squares, and the closest is kept. In 4 bits, large weights count for more in the fit: a
    plain one would move a model further than no fit at all.
    """
    offset = 1 << (bits - 1)
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))  # with its sign
    importance = groups.square() + 8 * groups.square().mean(-1, keepdim=True) if bits == 4 else 1

    def levels_for(scale: Tensor) -> Tensor:
        return torch.round((groups / scale).masked_fill(scale == 0, 0).clamp(-offset, offset - 1))

    candidates = []
    gains = []  # how much of the squared error each removes
    for quarters in range(-4, 5):
        levels = levels_for(largest / -(offset + quarters / 4))
        correlation = (importance * groups * levels).sum(-1)
        scale = correlation / (importance * levels.square()).sum(-1).clamp(min=1e-30)
        candidates.append(scale)
        gains.append(scale * correlation)
    best = torch.stack(gains, dim=-1).argmax(-1, keepdim=True)
    scales.copy_(torch.stack(candidates, dim=-1).gather(-1, best)[..., 0])

    codes = (levels_for(scales.float()[..., None]) + offset).flatten(1)
    values.copy_(codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2])
