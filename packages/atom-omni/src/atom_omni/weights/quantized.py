"""A quantized matrix that passes for a tensor, so that any model's loader can rename, cut and place it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.kernels.reference.dequantize import dequantize
from atom_omni.kernels import kernels_on


class QuantizedWeight(Tensor):
    """Its views stay unread. Anything else that is done to it is done to its dequantized values."""

    stored: LazyMatrix
    whole_shape: tuple[int, ...]
    layout_of_view: Tensor
    """On the meta device: this view's sizes, strides and offset within the whole."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, stored: LazyMatrix, whole_shape: tuple[int, ...], view: Tensor) -> "QuantizedWeight":
        weight: QuantizedWeight = Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=torch.device("cpu")
        )
        weight.stored = stored
        weight.whole_shape = whole_shape
        weight.layout_of_view = view
        return weight

    @classmethod
    def of(cls, stored: LazyMatrix, shape: tuple[int, ...]) -> "QuantizedWeight":
        return cls(stored, shape, torch.empty(shape, dtype=torch.float32, device="meta"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight = args[0]
        kwargs = kwargs or {}
        if func.is_view and isinstance(weight, cls):
            views = func(weight.layout_of_view, *args[1:], **kwargs)
            if all(view.dtype == weight.dtype for view in _pytree.tree_leaves(views)):
                return _pytree.tree_map(lambda view: cls(weight.stored, weight.whole_shape, view), views)
        if func._schema.is_mutable and isinstance(weight, cls):
            raise RuntimeError(f"ATOM cannot apply {func} to a quantized weight in place. Use unquantized weights.")
        args, kwargs = _pytree.tree_map_only(cls, cls.dequantized, (args, kwargs))
        return func(*args, **kwargs)

    def dequantized(self) -> Tensor:
        columns = range(self.whole_shape[-1])
        whole = dequantize(self.stored.inputs(columns, kernels_on(self.device).layout)).contiguous()
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())
