import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.matrices import claim_matrix, is_quantized
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight


class Linear(SelfLoading):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.weight = declare_weight(outputs, inputs)
        self.bias = declare_weight(outputs) if bias else None
        self._quantized: Matrix | None = None

    @property
    def matrix(self) -> Matrix:
        return self._quantized or Matrix(self.weight, self.bias)

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if not is_quantized(claims, f"{path}.weight"):
            return None
        stored = claim_matrix(
            claims, f"{path}.weight", tuple(self.weight.shape), None if self.bias is None else f"{path}.bias"
        )

        def bind(fetch: Fetch) -> None:
            (self._quantized,) = stored.bind(fetch)
            del self.weight, self.bias

        return bind


def project(context: Context, role: str, x: Tensor, *linears: Linear, dtype: torch.dtype | None = None) -> Tensor:
    """The outputs of all `linears` side by side, from one op. Their weights are never concatenated."""
    out = context.buffer(role, len(x), sum(linear.outputs for linear in linears), dtype=dtype)
    context.kernels.linear(out, x, [linear.matrix for linear in linears])
    return out
