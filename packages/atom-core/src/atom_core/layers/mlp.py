"""The dense feed-forward layer."""

from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.matrices import claim_matrix, stored_name
from atom_core.checkpoint.plan import Binder
from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.kernels.arguments import LowRank
from atom_core.kernels.features import Feature
from atom_core.kernels.moe import GELU_TANH, SILU, Activation, Expert, Mlp, MlpWorkspace
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, MergedLinear, shard_together, shifted, updates_side_by_side

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def require_silu(config: Config) -> None:
    """Refuses any other activation."""
    if activation_of(config, "hidden_act") != SILU:
        raise config.invalid("hidden_act", "ATOM supports only silu in experts")


def activation_of(config: Config, key: str) -> Activation:
    """The one that this key names."""
    name = config.text(key, "silu")
    if name not in _ACTIVATIONS:
        raise config.invalid(key, f"ATOM supports only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class _Half(Linear):
    """The gate's projection or the other, which transformers may have saved as the two halves of one weight."""

    def claim(self, claims: Claims, path: str) -> Binder | None:
        parent, _, name = path.rpartition(".")
        whole = f"{parent}.gate_up_proj.weight"
        if self.bias is not None or not stored_name(claims, whole):
            return super().claim(claims, path)
        stored = claim_matrix(claims, whole, (2 * self.out_features, self.in_features), bias=None)
        first_row = 0 if name == "gate_proj" else self.out_features

        def bind(fetch: Fetch) -> None:
            (matrix,) = stored.bind(fetch)
            self._stored = matrix.rows(first_row, first_row + self.out_features)

        return bind


class GatedMLP(ShardedModule):
    """SwiGLU or GeGLU (Shazeer, 2020): down(activation(gate(x)) * up(x)), on [tokens, hidden_size].

    The activation is `hidden_act`, unless one is given. If `merged`, gate and up are stored as one weight.
    With a squared ReLU there is no gate.
    """

    def __init__(
        self,
        config: Config,
        context: Context,
        intermediate_size: int,
        bias: bool = False,
        activation: Activation | None = None,
        *,
        merged: bool = False,
    ) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        local_channels = context.groups.tp.channel_share(intermediate_size, "MLP channels")
        self.context = context
        self.activation = activation or activation_of(config, "hidden_act")
        self._inputs: tuple[Linear, ...]
        if self.activation.squared_relu:
            context.require(Feature.SQUARED_RELU, "an MLP with no gate")
            self.up_proj: Linear = Linear(hidden_size, intermediate_size, bias, rows=local_channels)
            self._inputs = (self.up_proj,)
        elif merged:
            halves = [local_channels, shifted(local_channels, intermediate_size)]
            self.gate_up_proj = MergedLinear(hidden_size, 2 * intermediate_size, halves, bias)
            self._inputs = (self.gate_up_proj,)
        else:
            self.gate_proj = _Half(hidden_size, intermediate_size, bias, rows=local_channels)
            self.up_proj = _Half(hidden_size, intermediate_size, bias, rows=local_channels)
            self._inputs = (self.gate_proj, self.up_proj)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, columns=local_channels)

    def shard(self, materializer: Materializer) -> None:
        shard_together(self.context, materializer, *self._inputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.context.sum_over_tp(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the output."""
        context = self.context
        workspace = self.workspace(x)
        if updates := self.lora_updates():
            token_loras = context.buffers.token_loras(len(x))
            context.kernels.gated_mlp_with_loras(workspace.out, x, self.weights, token_loras, updates)
        else:
            context.kernels.gated_mlp(workspace.out, x, self.weights, workspace.gate_up)
        return workspace.out

    def lora_updates(self) -> list[LowRank]:
        """Those of the current step."""
        if not self.context.loras:
            return []
        updates = updates_side_by_side(self.context, (*self._inputs, self.down_proj))
        missing_gate = len(self.down_proj.columns) if self.activation.squared_relu else 0
        return [update._replace(first_output=missing_gate + update.first_output) for update in updates]

    @property
    def weights(self) -> Mlp:
        gate = self._inputs[0].matrices[0]
        up = self._inputs[-1].matrices[-1]
        return Mlp(Expert(gate, up, self.down_proj.matrix), self.activation, self.context.joined.get(self._inputs))

    def workspace(self, x: Tensor) -> MlpWorkspace:
        buffers = self.context.buffers
        return MlpWorkspace(buffers.gate_up(len(x), 2 * len(self.down_proj.columns)), buffers.update(*x.shape))
