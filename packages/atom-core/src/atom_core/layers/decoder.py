"""The stack of pre-norm layers."""

from collections.abc import Iterable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.embedding import Embedding
from atom_core.layers.norm import RMSNorm
from atom_core.layers.rope import Rope
from atom_core.runtime.step import Step


def _norm(config: Config, context: Context) -> RMSNorm:
    return RMSNorm(context, config.integer("hidden_size"), config.number("rms_norm_eps"))


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, context: Context, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = _norm(config, context)
        self.self_attn = attention
        self.post_attention_layernorm = _norm(config, context)
        self.mlp = mlp

    def forward(self, residual: Tensor, update: Tensor | None, angles: Tensor, step: Step) -> Tensor:
        """Takes and returns an update not yet added to the residual stream: the next norm adds it in the same pass."""
        attended = self.self_attn(self.input_layernorm(residual, update), angles, step)
        new_update: Tensor = self.mlp(self.post_attention_layernorm(residual, attended))
        return new_update


class Decoder(nn.Module):
    def __init__(self, config: Config, context: Context, rope: Rope, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.embed_tokens = Embedding(context, config.integer("vocab_size"), config.integer("hidden_size"))
        self.rope = rope
        self.layers = nn.ModuleList(layers)
        self.norm = _norm(config, context)

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        angles, update = self.rope(positions), None
        for layer in self.layers:
            update = layer(residual, update, angles, step)
        hidden: Tensor = self.norm(residual, update)
        return hidden
