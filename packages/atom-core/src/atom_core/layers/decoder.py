"""The stack of pre-norm layers."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.embedding import Embedding
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


@dataclass(frozen=True)
class Multipliers:
    embeddings: float = 1.0
    updates: float = 1.0
    """Of what attention and the MLP add to the residual stream."""
    logits: float = 1.0


class DecoderLayer(nn.Module):
    def __init__(self, norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = norm()
        self.self_attn = attention
        self.post_attention_layernorm = norm()
        self.mlp = mlp

    def forward(self, residual: Tensor, update: Tensor | None, angles: Tensor, step: Step) -> Tensor:
        """Takes and returns an update not yet added to the residual stream: the next norm adds it in the same pass."""
        attended = self.self_attn(self.input_layernorm(residual, update), angles, step)
        new_update: Tensor = self.mlp(self.post_attention_layernorm(residual, attended))
        return new_update


class Decoder(nn.Module):
    """One pipeline stage: its own layers, the embeddings if it is the first, and the final norm if it is the last."""

    def __init__(
        self, config: Config, context: Context, rope: nn.Module, layer: Callable[[int], nn.Module], norm: RMSNorm
    ) -> None:
        super().__init__()
        self.context, self.update_scale = context, norm.update_scale
        if context.groups.is_first_stage:
            self.embed_tokens = Embedding(context, config.integer("vocab_size"), config.integer("hidden_size"))
        self.rope = rope
        own = context.groups.own_layers(config.integer("num_hidden_layers"))
        self.layers = nn.ModuleDict({str(i): layer(i) for i in own})
        if context.groups.is_last_stage:
            self.norm = norm

    def carried(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        angles, update = self.rope(positions), None
        for layer in self.layers.values():
            update = layer(residual, update, angles, step)
        if not self.context.groups.is_last_stage:
            assert update is not None
            self.context.kernels.call(lambda: residual.add_(update, alpha=self.update_scale))
            return residual
        hidden: Tensor = self.norm(residual, update)
        return hidden
