"""The core's kernels, chosen once for a pipeline's device."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.interface import Kernels


@functools.cache
def kernels_on(device: torch.device, dtype: torch.dtype = torch.float32) -> Kernels:
    """Each back end takes every dtype. One that is chosen for 16 bits repacks integers, and may round activations."""
    return choose_kernels(device, dtype)


def dense_rows(x: Tensor) -> Tensor:
    """The kernels take any strides but the innermost."""
    return x if x.stride(-1) == 1 else x.contiguous()


def current_forward(module: nn.Module) -> Any:
    """The module's own computation, inside any of omni's hooks."""
    return getattr(module, _forward_name(module))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """`forward` takes the module first. Omni's hooks, for parallelism and offloading, stay around it."""
    setattr(module, _forward_name(module), types.MethodType(forward, module))


def _forward_name(module: nn.Module) -> str:
    return "_omni_original_forward" if "_omni_original_forward" in vars(module) else "forward"
