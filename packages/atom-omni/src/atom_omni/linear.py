"""Omni's linear layers on the core's kernel. They keep their weights, which offloading may swap at any time."""

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_omni.kernels import dense_rows, kernels_on


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = weight.new_empty(*x.shape[:-1], len(weight))
    rows = dense_rows(x.reshape(-1, x.shape[-1]))
    kernels_on(x.device).linear(out.view(-1, len(weight)), rows, [Matrix(dense_rows(weight), bias)])
    return out


class AtomLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def adopt(pipeline: nn.Module) -> int:
    """Returns how many layers it took. Subclasses and quantized layers keep their own arithmetic."""
    taken = 0
    for module in pipeline.modules():
        method = getattr(module, "quant_method", None)
        if type(module) is nn.Linear and module.weight.dtype in FLOAT_DTYPES:
            module.__class__ = AtomLinear
        elif type(method) is UnquantizedLinearMethod:
            method._gemm_impl = lambda layer, x, weight, bias: linear(x, weight, bias)  # type: ignore[union-attr]
        else:
            continue
        taken += 1
    return taken
