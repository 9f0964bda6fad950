"""Heads that draft: one more layer, which sees a position's hidden state and the token after it."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.layers.context import Context
from atom_core.layers.decoder import DecoderLayer
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


class DraftHead(nn.Module):
    """What a family's `build_draft_head` returns."""

    def draft(self, embeddings: Tensor, prior_hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        """Hidden states [tokens, hidden_size] for the token after next. `prior_hidden` is from `hidden_for_draft`."""
        raise NotImplementedError


class MtpHead(DecoderLayer, DraftHead):
    """DeepSeek-V3's MTP module: a decoder layer on a projection of both inputs, normalized and side by side."""

    def __init__(
        self,
        context: Context,
        rope: nn.Module | None,
        new_norm: Callable[[], RMSNorm],
        attention: nn.Module,
        mlp: nn.Module,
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
        context = self.context
        num_tokens, hidden_size = prior_hidden.shape
        joined = context.buffers.draft_input(num_tokens, 2, hidden_size)
        context.kernels.rms_norm(joined[:, 0], embeddings, self.enorm.weight, self.enorm.epsilon)
        context.kernels.rms_norm(joined[:, 1], prior_hidden, self.hnorm.weight, self.hnorm.epsilon)
        residual = project(context, context.buffers.residual, joined.flatten(1), self.eh_proj)
        update = self(residual, None, self.rope and self.rope(positions), step)
        hidden: Tensor = self.norm(residual, update)
        return hidden
