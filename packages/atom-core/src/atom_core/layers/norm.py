from torch import Tensor, nn

from atom_core.checkpoint.keeping import Keeper, Keeping, keep_parameter
from atom_core.layers.context import Context, declare_weight


class RMSNorm(nn.Module):
    def __init__(self, context: Context, width: int, epsilon: float, update_scale: float = 1.0) -> None:
        super().__init__()
        self.context = context
        self.epsilon = epsilon
        self.update_scale = update_scale
        self.weight = declare_weight(width)

    def forward(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to the residual stream in place, and return the stream normalized."""
        out = self.context.buffer("normalized", *residual.shape)
        if update is None:
            self.context.kernels.rms_norm(out, residual, self.weight, self.epsilon)
        else:
            self.context.kernels.rms_norm(out, update, self.weight, self.epsilon, residual, self.update_scale)
        return out

    def in_place(self, x: Tensor) -> None:
        self.context.kernels.rms_norm(x, x, self.weight, self.epsilon)


class SplitRMSNorm(RMSNorm, Keeping):
    """Over channels that TP ranks divide. Several ranks may hold the same ones."""

    def __init__(self, context: Context, width: int, epsilon: float, own: range) -> None:
        super().__init__(context, width, epsilon)
        self.own = own

    def keep(self, keeper: Keeper) -> None:
        keep_parameter(self, "weight", keeper, self.own)

    def in_place(self, x: Tensor) -> None:
        tp = self.context.groups.tp

        def normalize() -> None:
            means = x.float().square().mean(-1, keepdim=True)
            tp.all_reduce(means)
            x.copy_(x * (means / tp.size + self.epsilon).rsqrt() * self.weight)

        if tp.size == 1:
            super().in_place(x)
        else:
            self.context.kernels.call(normalize)


class OffsetRMSNorm(RMSNorm, Keeping):
    """Its weight is stored less 1."""

    def keep(self, keeper: Keeper) -> None:
        self.weight = nn.Parameter(keeper.tensor(self.weight).float() + 1, requires_grad=False)


class LayerNorm(nn.Module):
    def __init__(self, context: Context, width: int, epsilon: float) -> None:
        super().__init__()
        self.context, self.epsilon = context, epsilon
        self.weight, self.bias = declare_weight(width), declare_weight(width)

    def forward(self, out: Tensor, x: Tensor) -> Tensor:
        self.context.kernels.layer_norm(out, x, self.weight, self.bias, self.epsilon)
        return out
