"""The MoE of Kimi-K3 and Nemotron 3 Super."""

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, project
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import RMSNorm


class LatentMoE(MoE):
    """The routed experts work in a narrower space. The router and the shared experts do not."""

    def __init__(
        self,
        config: Config,
        context: Context,
        routing: Routing,
        intermediate_size: int,
        shared_intermediate_size: int,
        activation: Activation,
        latent_size: int,
        has_norm: bool = False,
    ) -> None:
        hidden_size = config.integer("hidden_size")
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
        self.routed_expert_down_proj = Linear(hidden_size, latent_size)
        self.routed_expert_norm = RMSNorm(context, latent_size, config.number("rms_norm_eps")) if has_norm else None
        self.routed_expert_up_proj = Linear(latent_size, hidden_size)
        self._expert_input = context.buffers.named("expert_input")

    def forward(self, x: Tensor) -> Tensor:
        context = self.context
        latent = project(context, self._expert_input, x, self.routed_expert_down_proj)
        latent_out = self.all_experts(self.route(x)._replace(x=latent))
        if self.routed_expert_norm:
            self.routed_expert_norm.in_place(latent_out)
        out = project(context, self._expert_input, latent_out, self.routed_expert_up_proj)
        if self.shared_experts:
            context.kernels.scale(out, self.shared_experts(x), addend=out)
        return out
