"""The gated delta net (Yang et al., 2024): linear attention, as Qwen3-Next has it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.kernels.arguments import DeltaGates
from atom_core.kernels.moe import SILU
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, MergedLinear, channels, project, shifted
from atom_core.layers.norm import RMSNorm
from atom_core.layers.recurrent.delta_rule import Convolution, DeltaInputs, DeltaRuleLayer
from atom_core.runtime.step import Step

BY_HEAD_KEY = "gguf_delta_net_by_head"
"""By which the GGUF reader says how a file has the projections, whatever the family's own way."""


class _Projections(NamedTuple):
    """Views of the input projections, each [tokens, key heads, channels]. Checkpoints call them q, k, v, z, b and a."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    output_gates: Tensor
    betas: Tensor
    time_steps: Tensor


class DeltaNet(DeltaRuleLayer):
    """Qwen3-Next's recurrent layer, from and to [tokens, hidden_size]. A group of value heads shares each key head.

    If `stored_by_head`, the checkpoint has all that belongs to one key head together. Otherwise all queries come first.
    """

    def __init__(self, config: Config, context: Context, stored_by_head: bool) -> None:
        num_k_heads = config.integer("linear_num_key_heads")
        num_v_heads = config.integer("linear_num_value_heads")
        k_head_dim = config.integer("linear_key_head_dim")
        v_head_dim = config.integer("linear_value_head_dim")
        kernel_size = config.integer("linear_conv_kernel_dim")
        if num_v_heads % num_k_heads:
            raise config.invalid("linear_num_key_heads", f"must divide the {num_v_heads} value heads")
        hidden_size = config.integer("hidden_size")
        group_size = num_v_heads // num_k_heads
        local_k_heads = context.groups.tp.share(num_k_heads, "delta-net heads")
        local_v_heads = channels(local_k_heads, group_size)

        k_size = num_k_heads * k_head_dim
        v_size = num_v_heads * v_head_dim
        qkv_size = 2 * k_size + v_size
        k_channels = channels(local_k_heads, k_head_dim)
        v_channels = channels(local_v_heads, v_head_dim)
        qkv_ranges = [k_channels, shifted(k_channels, k_size), shifted(v_channels, 2 * k_size)]
        conv1d = Convolution(qkv_size, kernel_size, qkv_ranges)
        super().__init__(context, conv1d, state_shape=(len(local_v_heads), k_head_dim, v_head_dim))

        self.stored_by_head = stored_by_head
        self.num_local_k_heads = len(local_k_heads)
        self.local_v_heads = local_v_heads
        self.group_size = group_size
        self.k_head_dim = k_head_dim
        self.v_head_dim = v_head_dim
        if stored_by_head:
            qkvz_rows = channels(local_k_heads, 2 * k_head_dim + 2 * group_size * v_head_dim)
            self.in_proj_qkvz = Linear(hidden_size, qkv_size + v_size, rows=qkvz_rows)
            ba_rows = channels(local_k_heads, 2 * group_size)
            self.in_proj_ba = Linear(hidden_size, 2 * num_v_heads, rows=ba_rows, min_bits=16)
            self._in_projs = [self.in_proj_qkvz, self.in_proj_ba]
        else:
            self.in_proj_qkv = MergedLinear(hidden_size, qkv_size, qkv_ranges)
            self.in_proj_z = Linear(hidden_size, v_size, rows=v_channels)
            self.in_proj_b = Linear(hidden_size, num_v_heads, rows=self.local_v_heads, min_bits=16)
            self.in_proj_a = Linear(hidden_size, num_v_heads, rows=self.local_v_heads, min_bits=16)
            self._in_projs = [self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a]
        self.A_log = declare_weight(num_v_heads)
        self.dt_bias = declare_weight(num_v_heads)
        self.norm = RMSNorm(context, v_head_dim, config.number("rms_norm_eps"))
        self.out_proj = Linear(v_size, hidden_size, columns=v_channels)

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "A_log", materializer, self.local_v_heads)
        shard_parameter(self, "dt_bias", materializer, self.local_v_heads)

    def forward(self, x: Tensor, cos_sin: Tensor, step: Step) -> Tensor:
        context = self.context
        projections = self._split(project(context, context.buffers.delta_projected, x, *self._in_projs))
        out = self.recur(DeltaInputs(*(getattr(projections, name) for name in DeltaInputs._fields)), step)
        self.norm.in_place(out)
        by_key_head = out.view(projections.output_gates.shape)
        context.kernels.gated_activation(by_key_head, projections.output_gates, by_key_head, SILU)
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.out_proj))

    def gates(self, inputs: DeltaInputs) -> DeltaGates:
        return DeltaGates(inputs.betas, inputs.time_steps, self.A_log, self.dt_bias)

    def _split(self, projected: Tensor) -> _Projections:
        group_dim = self.group_size * self.v_head_dim
        qkvz_dims = [self.k_head_dim, self.k_head_dim, group_dim, group_dim]
        ba_dims = [self.group_size, self.group_size]
        if not self.stored_by_head:
            return _Projections(*self._split_by_head(projected, qkvz_dims + ba_dims))
        qkvz, ba = self._split_by_head(projected, [sum(qkvz_dims), sum(ba_dims)])
        return _Projections(*qkvz.split_with_sizes(qkvz_dims, dim=2), *ba.split_with_sizes(ba_dims, dim=2))

    def _split_by_head(self, projected: Tensor, dims: Sequence[int]) -> list[Tensor]:
        """Consecutive parts of [tokens, key heads, dim]."""
        num_heads = self.num_local_k_heads
        parts = projected.split_with_sizes([num_heads * dim for dim in dims], dim=1)
        return [part.unflatten(1, (num_heads, dim)) for part, dim in zip(parts, dims, strict=True)]
