"""Omni's linear layers on the core's kernel. They keep their weights, which offloading may swap at any time."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_omni.kernels import dense_rows, kernels_on


def matrix_of(layer: Any, weight: Tensor) -> Matrix:
    """The layer's quantized copy if it has one, or else `weight` as it is now."""
    return getattr(layer, "atom_quantized", None) or Matrix(dense_rows(weight))


def linear(layer: object, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., in_features] times weight [out_features, in_features], plus the bias."""
    out = weight.new_empty(*x.shape[:-1], len(weight))
    rows = dense_rows(x.reshape(-1, x.shape[-1]))
    kernels_on(x.device).linear(out.view(-1, len(weight)), rows, [matrix_of(layer, weight)._replace(bias=bias)])
    return out


class AtomLinear(nn.Linear):
    """What `adopt` turns a plain linear layer into."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(self, input, self.weight, self.bias)


def adopt(pipeline: nn.Module) -> list[Any]:
    """Returns the layers that it took. Subclasses and layers that omni quantized keep their own arithmetic."""
    layers: list[Any] = []
    for module in pipeline.modules():
        method: Any = getattr(module, "quant_method", None)
        if type(module) is nn.Linear and module.weight.dtype in FLOAT_DTYPES:
            module.__class__ = AtomLinear
            layers.append(module)
        elif type(method) is UnquantizedLinearMethod:
            method._gemm_impl = linear
            layers.append(module)
    return layers


def quantize(layers: list[Any], materializer: Materializer) -> None:
    """Give each layer a quantized copy of its weight, and free the original."""
    for layer in layers:
        layer.atom_quantized = materializer.matrix(Matrix(dense_rows(layer.weight)))
        layer.weight = released(layer.weight)


def released(weight: Tensor) -> nn.Parameter:
    """Its shape and dtype, which models read, with no memory. Any code that used its values would get NaN."""
    return nn.Parameter(weight.new_full((), torch.nan).expand_as(weight), requires_grad=False)
