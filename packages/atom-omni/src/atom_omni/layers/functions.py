"""Takes over functions of torch that a layer calls directly: attention, and products in a dtype that the CPU lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from atom_omni.attention import attend
from atom_omni.kernels import current_forward, replace_forward
from atom_omni.layers import convolution

_PRODUCTS = {
    *(getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "bmm", "baddbmm")),
}


def adopt(root: nn.Module) -> None:
    """Inside attention layers, and those convolutions that the core does not take."""
    for module in root.modules():
        is_attention = hasattr(module, "processor") or type(module).__name__.endswith(("Attention", "AttentionBlock"))
        is_foreign = type(module).__module__.startswith(("diffusers.", "transformers."))
        is_left = isinstance(module, nn.modules.conv._ConvNd) and not convolution.is_adoptable(module)
        if (is_attention and is_foreign) or is_left:
            replace_forward(module, _intercepted(current_forward(module)))


def _intercepted(forward: Any) -> Callable[..., Any]:
    @functools.wraps(getattr(forward, "__func__", forward))
    def intercepted(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Interception():
            return forward(*args, **kwargs)

    return intercepted


class _Interception(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func in _PRODUCTS and args and "out" not in kwargs and is_slow_in(dtype := _dtype_of_product(args[0])):
            named = {name: _widened(value) for name, value in kwargs.items()}
            with torch.autocast("cpu", enabled=False):
                return func(*map(_widened, args), **named).to(dtype)
        return func(*args, **kwargs)


def _dtype_of_product(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


@functools.cache
def is_slow_in(dtype: torch.dtype) -> bool:
    """Where oneDNN lacks a dtype, torch's products in it take up to a hundred times as long as in float32."""
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's, in [batch, heads, tokens, width]. That keeps whatever has a mask."""
    is_plain = query.ndim == key.ndim == 4 and len(query) == len(key) and key.numel() > 0
    if is_plain and attn_mask is None and not is_causal and not dropout_p:
        return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, scale).transpose(1, 2)
    dtype = query.dtype
    if is_slow_in(dtype):
        query, key, value = map(_widened, (query, key, value))
        attn_mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    ).to(dtype)
