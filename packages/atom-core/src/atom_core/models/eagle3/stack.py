"""EAGLE3's one layer, and the stack around it."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


class EagleAttention(Attention):
    """Reads the token's embedding and the hidden state side by side."""

    def build_inputs(self, in_features: int, bias: bool) -> tuple[Linear, ...]:
        return super().build_inputs(2 * in_features, bias)


class EagleLayer(DecoderLayer):
    """Has a norm for each of its attention's two inputs."""

    def __init__(
        self, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module, norm_before_residual: bool
    ) -> None:
        super().__init__(new_norm, attention, mlp)
        self.hidden_norm = new_norm()
        self.norm_before_residual = norm_before_residual


class EagleDecoder(Decoder):
    """EAGLE3's stack of one layer. `fc` makes a hidden state of the target's tapped ones."""

    def __init__(
        self,
        config: Config,
        context: Context,
        rope: nn.Module | None,
        layer: EagleLayer,
        norm: RMSNorm,
        tapped_size: int,
    ) -> None:
        super().__init__(config, context, rope, lambda _: layer, norm)
        self.fc = Linear(tapped_size, config.integer("hidden_size"), min_bits=8)

    def hidden_for_draft(self, hidden: Tensor) -> Tensor:
        """The residual, from before the final norm."""
        return self.context.buffers.residual(*hidden.shape)

    def draft(self, embeddings: Tensor, prior_hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        """`prior_hidden` is the target's [tokens, taps, its hidden size], or the head's own [tokens, hidden_size]."""
        context = self.context
        kernels = context.kernels
        layer = self.layers["0"]
        assert isinstance(layer, EagleLayer)
        if prior_hidden.ndim == 3:
            prior_hidden = project(context, context.buffers.update, prior_hidden.flatten(1), self.fc)
        num_tokens, hidden_size = prior_hidden.shape
        joined = context.buffers.draft_input(num_tokens, 2, hidden_size)
        kernels.rms_norm(joined[:, 0], embeddings, layer.input_layernorm.weight, layer.input_layernorm.epsilon)
        kernels.rms_norm(joined[:, 1], prior_hidden, layer.hidden_norm.weight, layer.hidden_norm.epsilon)
        residual = context.buffers.residual(num_tokens, hidden_size)
        kernels.scale(residual, joined[:, 1] if layer.norm_before_residual else prior_hidden)
        attention_out = layer.self_attn(joined.flatten(1), self.angles(positions), step)
        hidden: Tensor = self.norm(residual, layer.mlp(layer.post_attention_layernorm(residual, attention_out)))
        return hidden
