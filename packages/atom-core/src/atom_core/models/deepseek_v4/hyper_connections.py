"""Manifold-constrained hyper-connections (mHC, Xie et al., 2025): a residual of [tokens, hc_mult, hidden_size]."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.errors import UnsupportedError
from atom_core.kernels.arguments import HyperConnectionWeights
from atom_core.kernels.matrix import Matrix
from atom_core.layers.buffers import Buffer
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


def residual_copies(context: Context) -> Buffer:
    """The residual's memory, which the stack and the draft head share."""
    return context.buffers.named("hc_residual")


class HyperConnection(nn.Module):
    """`pre` blends the copies of the residual into a sublayer's input, and `post` mixes its output back into them.

    The one before the final norm has no `post`.
    """

    def __init__(self, config: Config, context: Context, has_post: bool = True) -> None:
        super().__init__()
        self.context = context
        self.hc_mult = config.integer("hc_mult")
        self.has_post = has_post
        # A logit for each copy in pre, one for each in post, and one for each pair of copies.
        num_logits = self.hc_mult * (self.hc_mult + 2) if has_post else self.hc_mult
        self.fn = declare_weight(num_logits, self.hc_mult * config.integer("hidden_size"))
        self.base = declare_weight(num_logits)
        self.scale = declare_weight(3 if has_post else 1)
        self.norm_epsilon = config.number("rms_norm_eps")
        self.epsilon = config.number("hc_eps")
        self.sinkhorn_iters = config.integer("hc_sinkhorn_iters")
        self._hc_logits = context.buffers.named("hc_logits", torch.float32)
        self._hc_mixing = context.buffers.named("hc_mixing", torch.float32)
        self._hc_out = context.buffers.named("hc_out")

    def pre(self, residual: Tensor) -> Tensor:
        context = self.context
        num_tokens, _, hidden_size = residual.shape
        logits = self._hc_logits(num_tokens, len(self.fn))
        context.kernels.linear(logits, residual.flatten(1), [Matrix(self.fn)])
        out = self._hc_out(num_tokens, hidden_size)
        mixing = self._mixing(num_tokens) if self.has_post else None
        weights = HyperConnectionWeights(
            base=self.base,
            scales=self.scale,
            norm_epsilon=self.norm_epsilon,
            epsilon=self.epsilon,
            sinkhorn_iters=self.sinkhorn_iters,
        )
        context.kernels.hc_pre(out, mixing, residual, logits, weights)
        return out

    def post(self, residual: Tensor, update: Tensor) -> None:
        self.context.kernels.hc_post(residual, update, self._mixing(len(residual)))

    def _mixing(self, num_tokens: int) -> Tensor:
        return self._hc_mixing(num_tokens, self.hc_mult * (self.hc_mult + 1))


class HyperLayer(DecoderLayer):
    """A decoder layer with a hyper-connection in place of each addition. It updates the residual in place."""

    def __init__(
        self, config: Config, context: Context, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__(new_norm, attention, mlp)
        self.attn_hc = HyperConnection(config, context)
        self.ffn_hc = HyperConnection(config, context)

    def forward(self, residual: Tensor, cos_sin: object, step: Step) -> None:  # type: ignore[override]
        x = self.input_layernorm(self.attn_hc.pre(residual))
        self.attn_hc.post(residual, self.self_attn(x, cos_sin, step))
        x = self.post_attention_layernorm(self.ffn_hc.pre(residual))
        self.ffn_hc.post(residual, self.mlp(x))


class HyperDecoder(Decoder):
    """A stack of `HyperLayer`. `ropes` has one RoPE for each compression ratio among them."""

    can_tap = False

    def __init__(
        self,
        config: Config,
        context: Context,
        ropes: Mapping[int, nn.Module],
        new_layer: Callable[[int], nn.Module],
        norm: RMSNorm,
    ) -> None:
        if context.groups.pp.size > 1 or context.groups.pcp.size > 1:
            raise UnsupportedError(
                "ATOM does not support PP or PCP for a model with hyper-connections. Use TP instead."
            )
        super().__init__(config, context, nn.ModuleList(ropes.values()), new_layer, norm)
        self.ropes = ropes
        self.hc_head = HyperConnection(config, context, has_post=False)

    def hidden_for_draft(self, hidden: Tensor) -> Tensor:
        """The draft head takes the whole residual, from before the final blend and norm."""
        return self._residual(*hidden.shape)

    def forward(self, embeddings: Tensor, positions: Tensor, step: Step) -> Tensor:
        residual = self._residual(*embeddings.shape)
        self.context.kernels.scale(residual, embeddings[:, None].expand_as(residual))
        cos_sin_by_ratio = {ratio: rope(positions) for ratio, rope in self.ropes.items()}
        for layer in self.layers.values():
            layer(residual, cos_sin_by_ratio, step)
        hidden: Tensor = self.norm(self.hc_head.pre(residual))
        return hidden

    def _residual(self, num_tokens: int, hidden_size: int) -> Tensor:
        return residual_copies(self.context)(num_tokens, self.hc_head.hc_mult, hidden_size)
