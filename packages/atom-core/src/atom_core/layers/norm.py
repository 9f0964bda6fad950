"""Norms over the last axis."""

import torch
from torch import Tensor, nn

from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.lora import replacements, take_result


class RMSNorm(nn.Module):
    """RMSNorm (Zhang and Sennrich, 2019), fused with the residual's addition. `update_scale` multiplies the addend."""

    stored_less = 0
    """What a stored weight lacks of the one that multiplies."""
    is_adaptable = True
    """False where the layer that computes it would leave out a LoRA's own weight."""

    def __init__(self, context: Context, size: int, epsilon: float, update_scale: float = 1.0) -> None:
        super().__init__()
        self.context = context
        self.epsilon = epsilon
        self.update_scale = update_scale
        self.size = size
        self.weight = declare_weight(size)

    def forward(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` to the residual in place, and returns the sum normalized."""
        out = self.context.buffers.normalized(*residual.shape)
        if update is None:
            self.context.kernels.rms_norm(out, residual, self.weight, self.epsilon)
        else:
            self.context.kernels.rms_norm(out, update, self.weight, self.epsilon, residual, self.update_scale)
        if self.context.loras:
            self._apply_loras(out, residual)
        return out

    def in_place(self, x: Tensor) -> None:
        context = self.context
        if not (context.loras and replacements(context, self)):
            context.kernels.rms_norm(x, x, self.weight, self.epsilon)
            return
        original = context.buffers.named("lora_input", x.dtype)(*x.shape)
        context.kernels.scale(original, x)
        context.kernels.rms_norm(x, x, self.weight, self.epsilon)
        self._apply_loras(x, original)

    def _apply_loras(self, out: Tensor, x: Tensor) -> None:
        context = self.context
        for lora, replacement in replacements(context, self):
            result = context.buffers.named("lora_result", out.dtype)(*out.shape)
            context.kernels.rms_norm(result, x, replacement.weight, self.epsilon)
            take_result(context, out, result, lora)


class ShardedRMSNorm(RMSNorm, ShardedModule):
    """Over channels that TP ranks divide. Several ranks may hold the same ones."""

    is_adaptable = False

    def __init__(self, context: Context, size: int, epsilon: float, local_channels: range) -> None:
        super().__init__(context, size, epsilon)
        self.local_channels = local_channels

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "weight", materializer, self.local_channels)

    def in_place(self, x: Tensor) -> None:
        tp = self.context.groups.tp

        def normalize() -> None:
            mean_squares = x.float().square().mean(-1, keepdim=True)
            tp.all_reduce(mean_squares)
            x.copy_(x * (mean_squares / tp.size + self.epsilon).rsqrt() * self.weight)

        if tp.size == 1:
            super().in_place(x)
        else:
            self.context.kernels.call(normalize)


class OffsetRMSNorm(RMSNorm, ShardedModule):
    """The zero-centred kind, whose weight is stored less 1."""

    stored_less = 1

    def shard(self, materializer: Materializer) -> None:
        self.weight = nn.Parameter(materializer.tensor(self.weight).float() + self.stored_less, requires_grad=False)


class UnitRMSNorm(RMSNorm):
    """With no weight of its own."""

    is_adaptable = False

    def __init__(self, context: Context, size: int, epsilon: float) -> None:
        super().__init__(context, size, epsilon)
        del self.weight
        self.weight = torch.ones(size, dtype=torch.float32, device=context.device)  # type: ignore[assignment]


class LayerNorm(nn.Module):
    """With a weight, and usually a bias. `out` may be `x`."""

    def __init__(self, context: Context, size: int, epsilon: float, bias: bool = True) -> None:
        super().__init__()
        self.context = context
        self.epsilon = epsilon
        self.weight = declare_weight(size)
        self.bias = declare_weight(size) if bias else torch.zeros(size, dtype=torch.float32, device=context.device)

    def forward(self, out: Tensor, x: Tensor) -> Tensor:
        self.context.kernels.layer_norm(out, x, self.weight, self.bias, self.epsilon)
        return out
