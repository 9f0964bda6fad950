"""The dense feed-forward layer."""

import math

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Expert, Mlp, MlpWorkspace
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear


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
        workspace = self.workspace(x)
        self.context.kernels.gated_mlp(workspace.out, x, self.weights, workspace.gate_up)
        return workspace.out

    @property
    def weights(self) -> Mlp:
        return Mlp(Expert(self.gate_proj.matrix, self.up_proj.matrix, self.down_proj.matrix), self.limit)

    def workspace(self, x: Tensor) -> MlpWorkspace:
        buffers = self.context.buffers
        return MlpWorkspace(buffers.gate_up(len(x), 2 * self.gate_proj.local_out_features), buffers.update(*x.shape))
