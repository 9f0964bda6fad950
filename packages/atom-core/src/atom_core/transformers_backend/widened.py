"""Runs a 16-bit model in float32, without a float32 copy of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_BLOCK_VALUES = 1 << 19  # of a linear layer's weight at a time, so that they stay in the CPU's cache
_SELECTIONS = (functional.embedding, Tensor.__getitem__)
_SHAPE_READERS = (Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "device")))
_DTYPE_READER = getattr(Tensor, "dtype").__get__  # noqa: B009


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Inside this, each 16-bit parameter and buffer acts as its float32 value."""
    tables: list[Any] = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    narrow = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and tensor.dtype in (torch.bfloat16, torch.float16)
    ]
    for table, name, tensor in narrow:
        # A vector is small, and may go straight to a kernel, as attention's sinks do.
        table[name] = tensor.float() if tensor.ndim < 2 else tensor.detach().as_subclass(_Widened)
    try:
        yield
    finally:
        for table, name, tensor in narrow:
            table[name] = tensor


class _Widened(Tensor):
    """A weight that is converted to float32 at each use, and only as much of it as that use needs at once."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _DTYPE_READER:
            return torch.float32
        with torch._C.DisableTorchFunctionSubclass():
            if func in _SHAPE_READERS:
                return func(*args, **kwargs)
            if func in _SELECTIONS:
                return func(*args, **kwargs).float()
            if func is functional.linear:
                return _linear(*args, **kwargs)
            return func(*_widen(args), **{name: _widen(value) for name, value in kwargs.items()})


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return value.float() if isinstance(value, _Widened) else value


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    blocks = weight.split(max(1, _BLOCK_VALUES // weight.shape[1]))
    out = torch.cat([functional.linear(x, block.float()) for block in blocks], dim=-1)
    return out if bias is None else out + bias.float()
