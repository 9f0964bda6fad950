"""The core's kernels, chosen once for a pipeline's device."""

import functools

import torch
from torch import Tensor

from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.interface import Kernels


@functools.cache
def kernels_on(device: torch.device, dtype: torch.dtype = torch.float32) -> Kernels:
    """A pipeline mixes dtypes, and each back end takes them all. `dtype` is that of the MoE's activations."""
    return choose_kernels(device, dtype)


def dense_rows(x: Tensor) -> Tensor:
    """The kernels take any strides but the innermost."""
    return x if x.stride(-1) == 1 else x.contiguous()
