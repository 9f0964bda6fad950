"""vLLM writes zeros over its whole cache, which would make all of it resident before the first request."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class LazyZeros(TorchFunctionMode):
    """Inside it, a flat `torch.zeros` of bytes has pages that the system supplies when they are first written."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and len(args) == 1 and isinstance(args[0], int) and kwargs.get("dtype") == torch.int8:
            pages = mmap.mmap(-1, args[0], flags=mmap.MAP_PRIVATE)
            return torch.frombuffer(pages, dtype=torch.int8)
        return func(*args, **kwargs)
