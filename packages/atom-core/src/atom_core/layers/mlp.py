import math

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, project


def require_silu(config: Config) -> None:
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.invalid("hidden_act", "ATOM supports only silu")


class GatedMLP(nn.Module):
    def __init__(
        self, config: Config, context: Context, width: int, bias: bool = False, limit: float = math.inf
    ) -> None:
        super().__init__()
        require_silu(config)
        hidden = config.integer("hidden_size")
        self.context, self.limit = context, limit
        own = context.groups.tp.channel_share(width, "MLP channels")
        self.gate_proj = Linear(hidden, width, bias, rows=own)
        self.up_proj = Linear(hidden, width, bias, rows=own)
        self.down_proj = Linear(width, hidden, bias, columns=own)

    def forward(self, x: Tensor) -> Tensor:
        return self.context.sum_over_tp(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the output."""
        gate, up = project(self.context, "gate_up", x, self.gate_proj, self.up_proj).chunk(2, dim=-1)
        self.context.kernels.gated_silu(gate, gate, up, self.limit)
        return project(self.context, "update", gate, self.down_proj)
