"""Linear layers on the core's kernel. Unless quantized they keep their weights, which offloading may swap."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.layers.vision import ops
from atom_omni import activations, memory, row_scales
from atom_omni.kernels import dense_rows, kernels_on, replace_forward


def is_linear(module: nn.Module) -> bool:
    """Subclasses of torch's layer, and layers that omni quantized, keep their own arithmetic."""
    if type(module) is nn.Linear:
        return module.weight.dtype in FLOAT_DTYPES
    return type(getattr(module, "quant_method", None)) is UnquantizedLinearMethod


def matrices_of(layer: Any, weight: Tensor) -> list[Matrix]:
    """The layer's quantized matrices, whose outputs lie side by side, or else `weight` as it is now."""
    return getattr(layer, "atom_matrices", None) or [Matrix(dense_rows(weight))]


def linear(layer: object, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., in_features] times weight [out_features, in_features], plus the bias and any LoRA of the layer."""
    matrices = matrices_of(layer, weight)
    if bias is not None:
        biases = bias.split([len(matrix.weight) for matrix in matrices])
        matrices = [matrix._replace(bias=own) for matrix, own in zip(matrices, biases, strict=True)]
    out = activations.new_empty(weight, (*x.shape[:-1], len(weight)))
    out_rows = out.view(-1, len(weight))
    rows = dense_rows(x.reshape(-1, x.shape[-1]))
    kernels = kernels_on(x.device)
    if len(rows) and len(matrices) == 1 and row_scales.made(matrices[0]):  # whose fast kernel is the convolution's
        kernels.custom(ops.convolve, out_rows[None, None], rows[None, None], matrices[0], ops.Window(1))
    else:
        kernels.linear(out_rows, rows, matrices)
    if updates := getattr(layer, "atom_updates", None):
        kernels.add_low_rank(out_rows, rows, torch.zeros(len(rows), dtype=torch.int32), updates)
    return out


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(layer, input, layer.weight, layer.bias)


def adopt(root: nn.Module) -> list[Any]:
    """Returns the layers that it took."""
    layers: list[Any] = [module for module in root.modules() if is_linear(module)]
    for layer in layers:
        if type(layer) is nn.Linear:
            replace_forward(layer, _forward)
        else:
            layer.quant_method._gemm_impl = linear
    return layers


def replace_weight(layer: Any, quantized: Matrix) -> None:
    """The layer computes from this copy, and frees the original."""
    layer.atom_matrices = [quantized]
    memory.give_back(layer.weight.data)
    layer.weight = released(layer.weight)


def released(weight: Tensor) -> nn.Parameter:
    """Its shape and dtype, which models read, with no memory. Any code that used its values would get NaN."""
    return nn.Parameter(weight.new_full((), torch.nan).expand_as(weight), requires_grad=False)
