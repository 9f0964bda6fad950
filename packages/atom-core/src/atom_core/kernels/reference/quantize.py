import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.matrix import GROUP


def quantize(values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
    """Tries nine scales that put a group's peak near the lowest level, refits each, and keeps the closest.

    In 4 bits, large weights count for more. A plain least-squares fit would move a model further than no fit at all.
    """
    half = 1 << bits - 1
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    peaks = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))

    importance = groups.square() + 8 * groups.square().mean(-1, keepdim=True) if bits == 4 else 1

    def levels(scale: Tensor) -> Tensor:
        return torch.round((groups / scale).masked_fill(scale == 0, 0).clamp(-half, half - 1))

    fits = []
    for step in range(-4, 5):
        level = levels(peaks / -(half + step / 4))
        along = (importance * groups * level).sum(-1)
        scale = along / (importance * level.square()).sum(-1).clamp(min=1e-30)
        fits.append(torch.stack([scale, scale * along]))
    candidates, gains = torch.stack(fits, dim=-1)
    scales.copy_(candidates.gather(-1, gains.argmax(-1, keepdim=True))[..., 0])
    codes = (levels(scales.float()[..., None]) + half).flatten(1)
    values.copy_(codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2])
