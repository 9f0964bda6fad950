"""Gemma 4's MoE."""

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import RMSNorm


class SelfNormingMoE(MoE):
    """Takes the bare residual, of which the router and the experts each have a norm.

    Each expert also has a learned scale.
    """

    def __init__(self, config: Config, context: Context, intermediate_size: int, activation: Activation) -> None:
        super().__init__(config, context, Routing(), intermediate_size, activation=activation)
        hidden_size = config.integer("hidden_size")
        self.router_norm = RMSNorm(context, hidden_size, config.number("rms_norm_eps"))
        self.experts_norm = RMSNorm(context, hidden_size, config.number("rms_norm_eps"))
        self.expert_scales = declare_weight(self.experts.num_experts)
        self._chosen_scales = context.buffers.named("chosen_scales", torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.context.kernels
        tokens = self.route(self.router_norm(x))
        scales = self._chosen_scales(*tokens.ids.shape)
        kernels.embed(scales.view(-1, 1), self.expert_scales[:, None], tokens.ids.view(-1))
        kernels.multiply(tokens.weights, scales)
        return self.all_experts(tokens._replace(x=self.experts_norm(x)))

    def router_logits(self, x: Tensor) -> Tensor:
        logits = super().router_logits(x)
        self.context.kernels.scale(logits, logits, x.shape[1] ** -0.5)
        return logits
