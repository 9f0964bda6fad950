"""A layer that may lack its attention, its MLP, or both."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.layers.attention.rope import CosSin
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


class PartialLayer(nn.Module):
    """As `DecoderLayer`. A half that is missing has no norm either."""

    def __init__(self, new_norm: Callable[[], RMSNorm], attention: nn.Module | None, mlp: nn.Module | None) -> None:
        super().__init__()
        if attention:
            self.input_layernorm = new_norm()
        self.self_attn = attention
        if mlp:
            self.post_attention_layernorm = new_norm()
        self.mlp = mlp

    def forward(self, residual: Tensor, update: Tensor | None, cos_sin: CosSin | None, step: Step) -> Tensor | None:
        if self.self_attn:
            update = self.self_attn(self.input_layernorm(residual, update), cos_sin, step)
        if self.mlp:
            update = self.mlp(self.post_attention_layernorm(residual, update))
        return update
