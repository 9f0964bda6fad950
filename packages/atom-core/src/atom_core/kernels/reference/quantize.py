"""Rounds weights to codes in groups, with a search for each group's scale."""

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.matrix import GROUP

_PRIOR_ROWS = 32  # of median size, which keep the few rows of a small matrix from counting as evidence
_MOST_IMPORTANCE = 32
# Where trials put a group's largest weight in a table, as shares of its lowest level and of its highest.
_LOW_PLACES = (1.09, 1.03, 0.97, 0.91, 0.85, 0.79)
_HIGH_PLACES = (1.05, 0.97, 0.89)


class Levels:
    """The values of an encoding's codes, which rise with the code."""

    def __init__(self, encoding: Encoding, device: torch.device) -> None:
        if encoding not in (Encoding.OFFSET_INT4, Encoding.NONLINEAR4, Encoding.OFFSET_INT8):
            raise ValueError("weights are quantized to OFFSET_INT4, NONLINEAR4 or OFFSET_INT8")
        self._spec = spec = encoding_spec(encoding)
        self.values = torch.tensor(spec.levels or range(-spec.offset, spec.offset), dtype=torch.float32, device=device)
        self._midpoints = (self.values[1:] + self.values[:-1]) / 2

    @property
    def places(self) -> list[float]:
        """Where the trials put a group's largest weight."""
        if not self._spec.levels:
            return [-(self._spec.offset + quarters / 4) for quarters in range(-4, 5)]
        lowest, *_, highest = self._spec.levels
        return [lowest * share for share in _LOW_PLACES] + [highest * share for share in _HIGH_PLACES]

    def codes(self, x: Tensor) -> Tensor:
        """Of the nearest levels, as int32."""
        if self._spec.levels:
            return torch.bucketize(x, self._midpoints, out_int32=True)
        offset = self._spec.offset
        return x.nan_to_num().round_().clamp_(-offset, offset - 1).add_(offset).int()

    def pack(self, codes: Tensor) -> Tensor:
        """[rows, bytes], from codes [rows, columns]."""
        return codes if self._spec.bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]


def inverse_or_zero(x: Tensor) -> Tensor:
    """A group of zeros has the scale 0."""
    return x.reciprocal().masked_fill_(x == 0, 0)


def guess_importance(weight: Tensor, encoding: Encoding) -> Tensor:
    """How large each column's inputs may be, in squares, from weight [out_features, in_features] alone.

    Training leaves the columns that meet large inputs with unusual norms: most are small, and some are large.
    In 8 bits that gains too little to pay for a pass over the weights.
    """
    if encoding_spec(encoding).bits == 8:
        return weight.new_ones(weight.shape[1], dtype=torch.float32)
    rows = len(weight)
    squares = torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square().nan_to_num(0, 0)
    ratios = (squares / squares.median() * rows + _PRIOR_ROWS) / (rows + _PRIOR_ROWS)
    return torch.maximum(ratios**2, ratios**-4).nan_to_num(_MOST_IMPORTANCE).clamp(max=_MOST_IMPORTANCE)


def quantize(values: Tensor, scales: Tensor, weight: Tensor, encoding: Encoding, importance: Tensor | None) -> None:
    """`Kernels.quantize`. Tries nine scales that put a group's largest weight near an end of the levels.

    Each is refitted by least squares, and the closest is kept. In 4 bits, large weights count for more in the fit: a
    plain one would move a model further than no fit at all.
    """
    levels = Levels(encoding, weight.device)
    groups = _in_groups(weight)
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))  # with its sign
    ratios = groups * inverse_or_zero(largest)
    importance = _in_groups(guess_importance(weight, encoding) if importance is None else importance)
    if encoding_spec(encoding).bits == 4:
        importance = importance * (ratios.square() + 8 * ratios.square().mean(-1, keepdim=True))

    candidates = []
    gains = []  # how much of the squared error each removes
    for place in levels.places:
        nearest = levels.values[levels.codes(ratios * place)]
        correlation = (importance * ratios * nearest).sum(-1)
        scale = correlation * inverse_or_zero((importance * nearest.square()).sum(-1))
        candidates.append(scale)
        gains.append(scale * correlation)
    best = torch.stack(gains, dim=-1).argmax(-1, keepdim=True)
    scales.copy_((torch.stack(candidates, dim=-1).gather(-1, best) * largest)[..., 0])
    values.copy_(levels.pack(levels.codes(groups * inverse_or_zero(scales.float())[..., None]).flatten(1)))


def _in_groups(x: Tensor) -> Tensor:
    return torch.unflatten(functional.pad(x.float(), (0, -x.shape[-1] % GROUP)), -1, (-1, GROUP))
