"""GPTQ (Frantar et al., 2022): each column makes up for the errors of those that were rounded before it.

This is the form that QuIP calls LDLQ (Chee et al., 2023), which needs one Cholesky factor and no inverse.
"""

import torch
from torch import Tensor

from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import GROUP
from atom_core.kernels.reference.quantize import Levels, inverse_or_zero
from atom_core.quantization.rounder import Rounded

_BLOCK_COLUMNS = 64  # whose errors reach all later columns in one matmul


class ErrorFeedback:
    """For the matrices that meet one input x [tokens, in_features], given as x.T @ x, which it overwrites."""

    def __init__(self, gram: Tensor, num_tokens: int) -> None:
        columns = len(gram)
        squares = gram.diagonal()
        # Few tokens show correlations that are not there, and miss inputs that other text will use.
        damping = 0.01 + 0.5 * columns / num_tokens
        floor = squares.mean() * (1e-4 + 4 / num_tokens)
        self._importance = (squares + floor) / squares.mean()
        gram /= squares.mean()
        squares.copy_(self._importance * (1 + damping))
        # Rounding runs from the last of these to the first, so the largest inputs have the most columns to help them.
        self._order = self._importance.argsort(stable=True)
        factor = torch.linalg.cholesky(gram[self._order][:, self._order])
        self._shares = (factor / factor.diagonal()).T.contiguous()  # [column, earlier column whose error it takes]

    def round(self, kernels: Kernels, out: Rounded, weight: Tensor, encoding: Encoding) -> None:
        """The scales are chosen first, so the columns need not be rounded group by group."""
        kernels.quantize(out.codes, out.scales, weight, encoding, self._importance)
        levels = Levels(encoding, weight.device)
        scales = out.scales.float().T.contiguous()  # [groups, rows]
        inverse_scales = inverse_or_zero(scales)
        errors = weight.T.contiguous()[self._order].float()  # [columns, rows]; each holds weights until it is rounded
        codes = torch.empty(errors.shape, dtype=torch.uint8)
        order = self._order.tolist()
        for end in range(len(order), 0, -_BLOCK_COLUMNS):
            start = max(end - _BLOCK_COLUMNS, 0)
            targets = torch.addmm(errors[start:end], self._shares[start:end, end:], errors[end:])
            for index in reversed(range(start, end)):
                column = order[index]
                group = column // GROUP
                done = slice(index + 1, end)
                target = targets[index - start].addmv_(errors[done].T, self._shares[index, done])
                nearest = levels.codes(target.mul_(inverse_scales[group]))
                codes[column] = nearest
                errors[index].addcmul_(levels.values.index_select(0, nearest), scales[group], value=-1)
        out.codes.copy_(levels.pack(codes.T))
