"""Heads that draft: one more layer, which sees a position's hidden state and the token after it."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm
from atom_core.models.deepseek_v4.hyper_connections import HyperConnection, HyperLayer
from atom_core.runtime.step import Step


class DraftHead(DecoderLayer):
    """DeepSeek-V3's MTP module: a decoder layer on a projection of both inputs, normalized and side by side."""

    def __init__(
        self, context: Context, rope: nn.Module, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__(new_norm, attention, mlp)
        self.context = context
        self.rope = rope
        self.enorm = new_norm()
        self.hnorm = new_norm()
        self.norm = new_norm()
        hidden_size = len(self.norm.weight)
        self.eh_proj = Linear(2 * hidden_size, hidden_size)

    def draft(self, embeddings: Tensor, prior_hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        """Hidden states for the token after next. Both inputs and the result are [tokens, hidden_size]."""
        context = self.context
        num_tokens, hidden_size = prior_hidden.shape
        joined = context.buffers.draft_input(num_tokens, 2, hidden_size)
        context.kernels.rms_norm(joined[:, 0], embeddings, self.enorm.weight, self.enorm.epsilon)
        context.kernels.rms_norm(joined[:, 1], prior_hidden, self.hnorm.weight, self.hnorm.epsilon)
        residual = project(context, context.buffers.residual, joined.flatten(1), self.eh_proj)
        update = self(residual, None, self.rope(positions), step)
        hidden: Tensor = self.norm(residual, update)
        return hidden


class HyperDraftHead(HyperLayer):
    """DeepSeek-V4's head. It takes and leaves every copy of the residual, and attends to a window alone."""

    def __init__(
        self,
        config: Config,
        context: Context,
        rope: nn.Module,
        new_norm: Callable[[], RMSNorm],
        attention: nn.Module,
        mlp: nn.Module,
    ) -> None:
        super().__init__(config, context, new_norm, attention, mlp)
        hidden_size = config.integer("hidden_size")
        self.context = context
        self.rope = rope
        self.enorm = new_norm()
        self.hnorm = new_norm()
        self.norm = new_norm()
        self.e_proj = Linear(hidden_size, hidden_size)
        self.h_proj = Linear(hidden_size, hidden_size)
        self.hc_head = HyperConnection(config, context, has_post=False)

    def draft(self, embeddings: Tensor, prior_hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        """As `DraftHead.draft`, but `prior_hidden` is [tokens, hc_mult, hidden_size]."""
        context = self.context
        residual = context.buffers.hc_residual(*prior_hidden.shape)
        self.hnorm.in_place(prior_hidden)
        context.kernels.linear(residual.flatten(0, 1), prior_hidden.flatten(0, 1), [self.h_proj.matrix])
        from_token = project(context, context.buffers.update, self.enorm(embeddings), self.e_proj)
        context.kernels.scale(residual, from_token[:, None].expand_as(residual), addend=residual)
        cos_sin_by_ratio = {0: self.rope(positions)}
        self(residual, cos_sin_by_ratio, step)
        hidden: Tensor = self.norm(self.hc_head.pre(residual))
        return hidden


class EagleLayer(DecoderLayer):
    """Its attention reads the token's embedding and the hidden state side by side, each behind a norm."""

    def __init__(
        self, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module, norm_before_residual: bool
    ) -> None:
        super().__init__(new_norm, attention, mlp)
        self.hidden_norm = new_norm()
        self.norm_before_residual = norm_before_residual


class EagleDecoder(Decoder):
    """EAGLE3's stack of one layer. `fc` makes a hidden state of the target's tapped ones."""

    def __init__(
        self, config: Config, context: Context, rope: nn.Module, layer: EagleLayer, norm: RMSNorm, tapped_size: int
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
