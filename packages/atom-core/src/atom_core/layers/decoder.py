"""The stack of pre-norm layers."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.embedding import Embedding
from atom_core.layers.norm import RMSNorm
from atom_core.layers.rope import Rope
from atom_core.runtime.step import Step


@dataclass(frozen=True)
class Multipliers:
    embeddings: float = 1.0
    updates: float = 1.0
    """Of what attention and the MLP add to the residual stream."""
    logits: float = 1.0


def _norm(config: Config, context: Context, update_scale: float) -> RMSNorm:
    return RMSNorm(context, config.integer("hidden_size"), config.number("rms_norm_eps"), update_scale)


class DecoderLayer(nn.Module):
    def __init__(
        self, config: Config, context: Context, attention: nn.Module, mlp: nn.Module, update_scale: float
    ) -> None:
        super().__init__()
        self.input_layernorm = _norm(config, context, update_scale)
        self.self_attn = attention
        self.post_attention_layernorm = _norm(config, context, update_scale)
        self.mlp = mlp

    def forward(self, residual: Tensor, update: Tensor | None, angles: Tensor, step: Step) -> Tensor:
        """Takes and returns an update not yet added to the residual stream: the next norm adds it in the same pass."""
        attended = self.self_attn(self.input_layernorm(residual, update), angles, step)
        new_update: Tensor = self.mlp(self.post_attention_layernorm(residual, attended))
        return new_update


class Decoder(nn.Module):
    def __init__(
        self, config: Config, context: Context, rope: Rope, layers: Iterable[nn.Module], update_scale: float
    ) -> None:
        super().__init__()
        self.embed_tokens = Embedding(context, config.integer("vocab_size"), config.integer("hidden_size"))
        self.rope = rope
        self.layers = nn.ModuleList(layers)
        self.norm = _norm(config, context, update_scale)

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        angles, update = self.rope(positions), None
        for layer in self.layers:
            update = layer(residual, update, angles, step)
        hidden: Tensor = self.norm(residual, update)
        return hidden
