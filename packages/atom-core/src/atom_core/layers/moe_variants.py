"""Mixtures that do something of their own between the router and the experts."""

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, project
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import RMSNorm


class InputWeightedMoE(MoE):
    """Llama 4's: the router's weight scales what a token's one expert takes, and not what it gives."""

    def __init__(self, config: Config, context: Context, intermediate_size: int) -> None:
        config.require({"num_experts_per_tok": [1]})
        super().__init__(
            config,
            context,
            Routing("sigmoid", renormalize=False),
            intermediate_size,
            shared_intermediate_size=intermediate_size,
            stacks="inputs first",
        )
        self._ones = torch.ones(context.max_tokens, 1, dtype=torch.float32, device=context.device)

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.context.kernels
        tokens = self._route(x)
        weighted = self.context.buffers.expert_input(*x.shape)
        kernels.scale(weighted, x)
        kernels.multiply(weighted, tokens.weights)
        return self._all_experts(tokens._replace(x=weighted, weights=self._ones[: len(x)]), self._shared_experts(x))


class SelfNormingMoE(MoE):
    """Gemma 4's: it takes the bare residual, of which the router and the experts each have a norm.

    Each expert also has a learned scale.
    """

    def __init__(self, config: Config, context: Context, intermediate_size: int, activation: Activation) -> None:
        super().__init__(config, context, Routing(), intermediate_size, activation=activation)
        hidden_size = config.integer("hidden_size")
        self.router_norm = RMSNorm(context, hidden_size, config.number("rms_norm_eps"))
        self.experts_norm = RMSNorm(context, hidden_size, config.number("rms_norm_eps"))
        self.expert_scales = declare_weight(self.experts.num_experts)

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.context.kernels
        tokens = self._route(self.router_norm(x))
        scales = self.context.buffers.expert_scales(*tokens.ids.shape)
        kernels.embed(scales.view(-1, 1), self.expert_scales[:, None], tokens.ids.view(-1))
        kernels.multiply(tokens.weights, scales)
        return self._all_experts(tokens._replace(x=self.experts_norm(x)))

    def _router_logits(self, x: Tensor) -> Tensor:
        logits = super()._router_logits(x)
        self.context.kernels.scale(logits, logits, x.shape[1] ** -0.5)
        return logits


class LatentMoE(MoE):
    """Kimi-K3's: the routed experts work in a narrower space. The router and the shared experts do not."""

    def __init__(
        self,
        config: Config,
        context: Context,
        routing: Routing,
        intermediate_size: int,
        shared_intermediate_size: int,
        activation: Activation,
    ) -> None:
        hidden_size = config.integer("hidden_size")
        latent_size = config.integer("routed_expert_hidden_size")
        super().__init__(
            config,
            context,
            routing,
            intermediate_size,
            correction_bias=True,
            shared_intermediate_size=shared_intermediate_size,
            activation=activation,
            expert_size=latent_size,
        )
        has_norm = config.flag("latent_moe_use_norm", False)
        self.routed_expert_down_proj = Linear(hidden_size, latent_size)
        self.routed_expert_norm = RMSNorm(context, latent_size, config.number("rms_norm_eps")) if has_norm else None
        self.routed_expert_up_proj = Linear(latent_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        context = self.context
        latent = project(context, context.buffers.expert_input, x, self.routed_expert_down_proj)
        latent_out = self._all_experts(self._route(x)._replace(x=latent))
        if self.routed_expert_norm:
            self.routed_expert_norm.in_place(latent_out)
        out = project(context, context.buffers.expert_input, latent_out, self.routed_expert_up_proj)
        if self.shared_experts:
            context.kernels.scale(out, self.shared_experts(x), addend=out)
        return out
