"""Hyper-connections: a decoder whose residual stream has several lanes."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.errors import UnsupportedError
from atom_core.kernels.interface import StreamWeights
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


class Connection(nn.Module):
    def __init__(self, config: Config, context: Context, updates: bool = True) -> None:
        super().__init__()
        self.context, self.lanes, self.updates = context, config.integer("hc_mult"), updates
        outputs = self.lanes * (self.lanes + 2) if updates else self.lanes
        self.fn = declare_weight(outputs, self.lanes * config.integer("hidden_size"))
        self.base, self.scale = declare_weight(outputs), declare_weight(3 if updates else 1)
        self.options = config.number("rms_norm_eps"), config.number("hc_eps"), config.integer("hc_sinkhorn_iters")

    def _mixing(self, tokens: int) -> Tensor:
        return self.context.buffer("mixing", tokens, self.lanes * (self.lanes + 1), dtype=torch.float32)

    def read(self, streams: Tensor) -> Tensor:
        context, (tokens, _, width) = self.context, streams.shape
        logits, out = (
            context.buffer("lane_logits", tokens, len(self.fn), dtype=torch.float32),
            context.buffer("read", tokens, width),
        )
        context.kernels.linear(logits, streams.flatten(1), [Matrix(self.fn)])
        mixing = self._mixing(tokens) if self.updates else None
        context.kernels.read_streams(out, mixing, streams, logits, StreamWeights(self.base, self.scale, *self.options))
        return out

    def update(self, streams: Tensor, update: Tensor) -> None:
        self.context.kernels.update_streams(streams, update, self._mixing(len(streams)))


class StreamLayer(DecoderLayer):
    def __init__(
        self, config: Config, context: Context, norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__(norm, attention, mlp)
        self.attn_hc, self.ffn_hc = Connection(config, context), Connection(config, context)

    def forward(self, streams: Tensor, angles: object, step: Step) -> None:  # type: ignore[override]
        self.attn_hc.update(streams, self.self_attn(self.input_layernorm(self.attn_hc.read(streams)), angles, step))
        self.ffn_hc.update(streams, self.mlp(self.post_attention_layernorm(self.ffn_hc.read(streams))))


class StreamDecoder(Decoder):
    def __init__(
        self,
        config: Config,
        context: Context,
        ropes: Mapping[int, nn.Module],
        layer: Callable[[int], nn.Module],
        norm: RMSNorm,
    ) -> None:
        if context.groups.pp.size > 1 or context.groups.pcp.size > 1:
            raise UnsupportedError(
                "ATOM does not support PP or PCP for a model with hyper-connections. Use TP instead."
            )
        super().__init__(config, context, nn.ModuleList(ropes.values()), layer, norm)
        self.ropes, self.hc_head = ropes, Connection(config, context, updates=False)

    def carried(self, hidden: Tensor) -> Tensor:
        return self.context.buffer("streams", len(hidden), self.hc_head.lanes, hidden.shape[1])

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        streams = self.carried(residual)
        self.context.kernels.call(lambda: streams.copy_(residual[:, None]))
        angles = {kind: rope(positions) for kind, rope in self.ropes.items()}
        for layer in self.layers.values():
            layer(streams, angles, step)
        hidden: Tensor = self.norm(self.hc_head.read(streams))
        return hidden
