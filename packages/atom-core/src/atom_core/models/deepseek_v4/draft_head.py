"""DeepSeek-V4's MTP head."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.draft import DraftHead
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm
from atom_core.models.deepseek_v4.hyper_connections import HyperConnection, HyperLayer, residual_copies
from atom_core.runtime.step import Step


class HyperDraftHead(HyperLayer, DraftHead):
    """Takes and leaves every copy of the residual, and attends to a window alone."""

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
        """`prior_hidden` is [tokens, hc_mult, hidden_size]."""
        context = self.context
        residual = residual_copies(context)(*prior_hidden.shape)
        self.hnorm.in_place(prior_hidden)
        context.kernels.linear(residual.flatten(0, 1), prior_hidden.flatten(0, 1), [self.h_proj.matrix])
        from_token = project(context, context.buffers.update, self.enorm(embeddings), self.e_proj)
        context.kernels.scale(residual, from_token[:, None].expand_as(residual), addend=residual)
        cos_sin_by_ratio = {0: self.rope(positions)}
        self(residual, cos_sin_by_ratio, step)
        hidden: Tensor = self.norm(self.hc_head.pre(residual))
        return hidden
