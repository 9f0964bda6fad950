"""Multi-token-prediction heads: one more layer, which sees a position's hidden state and the token after it."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.decoder import DecoderLayer
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm
from atom_core.layers.streams import Connection, StreamLayer
from atom_core.runtime.step import Step


class DraftHead(DecoderLayer):
    def __init__(
        self, context: Context, rope: nn.Module, norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__(norm, attention, mlp)
        self.context, self.rope = context, rope
        self.enorm, self.hnorm, self.norm = norm(), norm(), norm()
        self.eh_proj = Linear(2 * len(self.norm.weight), len(self.norm.weight))

    def draft(self, embedded: Tensor, prior: Tensor, positions: Tensor, step: Step) -> Tensor:
        joined = self.context.buffer("joined", len(prior), 2, prior.shape[1])
        for norm, out, x in zip((self.enorm, self.hnorm), joined.unbind(1), (embedded, prior), strict=True):
            self.context.kernels.rms_norm(out, x, norm.weight, norm.epsilon)
        residual = project(self.context, "residual", joined.flatten(1), self.eh_proj)
        hidden: Tensor = self.norm(residual, self(residual, None, self.rope(positions), step))
        return hidden


class StreamDraftHead(StreamLayer):
    """Takes and leaves all the lanes of the stream. It attends to a window alone."""

    def __init__(
        self,
        config: Config,
        context: Context,
        rope: nn.Module,
        norm: Callable[[], RMSNorm],
        attention: nn.Module,
        mlp: nn.Module,
    ) -> None:
        super().__init__(config, context, norm, attention, mlp)
        self.context, self.rope, width = context, rope, config.integer("hidden_size")
        self.enorm, self.hnorm, self.norm = norm(), norm(), norm()
        self.e_proj, self.h_proj = Linear(width, width), Linear(width, width)
        self.hc_head = Connection(config, context, updates=False)

    def draft(self, embedded: Tensor, prior: Tensor, positions: Tensor, step: Step) -> Tensor:
        context, streams = self.context, self.context.buffer("streams", *prior.shape)
        self.hnorm.in_place(prior)
        context.kernels.linear(streams.flatten(0, 1), prior.flatten(0, 1), [self.h_proj.matrix])
        token = project(context, "update", self.enorm(embedded), self.e_proj)
        context.kernels.call(lambda: streams.add_(token[:, None]))
        self(streams, {0: self.rope(positions)}, step)
        hidden: Tensor = self.norm(self.hc_head.read(streams))
        return hidden
