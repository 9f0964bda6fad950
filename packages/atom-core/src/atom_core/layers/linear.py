from torch import Tensor, nn

from atom_core.kernels.interface import Matrix
from atom_core.layers.context import Context, declare_weight


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.weight = declare_weight(outputs, inputs)
        self.bias = declare_weight(outputs) if bias else None

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.bias)


def project(context: Context, role: str, x: Tensor, *linears: Linear) -> Tensor:
    """The outputs of all `linears` side by side, from one op. Their weights are never concatenated."""
    out = context.buffer(role, len(x), sum(linear.outputs for linear in linears))
    context.kernels.linear(out, x, [linear.matrix for linear in linears])
    return out
