"""The dense feed-forward layer."""

import math

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, project


def require_silu(config: Config) -> None:
    """Refuses any other activation."""
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.invalid("hidden_act", "ATOM supports only silu")


class GatedMLP(nn.Module):
    """SwiGLU (Shazeer, 2020): down(silu(gate(x)) * up(x)), on [tokens, hidden_size]. `limit` clamps gate and up."""

    def __init__(
        self, config: Config, context: Context, intermediate_size: int, bias: bool = False, limit: float = math.inf
    ) -> None:
        super().__init__()
        require_silu(config)
        hidden_size = config.integer("hidden_size")
        local_channels = context.groups.tp.channel_share(intermediate_size, "MLP channels")
        self.context = context
        self.limit = limit
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, rows=local_channels)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, rows=local_channels)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, columns=local_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.context.sum_over_tp(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the output."""
        context = self.context
        gate, up = project(context, context.buffers.gate_up, x, self.gate_proj, self.up_proj).chunk(2, dim=-1)
        context.kernels.gated_silu(gate, gate, up, self.limit)
        return project(context, context.buffers.update, gate, self.down_proj)
