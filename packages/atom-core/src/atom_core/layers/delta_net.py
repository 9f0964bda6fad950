"""The gated delta net (Yang et al., 2024): linear attention, with a state of fixed size in place of a cache."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.kernels.interface import DeltaGates
from atom_core.kernels.moe import SILU
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, MergedLinear, channels, project, shifted
from atom_core.layers.norm import RMSNorm
from atom_core.layers.paged import StateCache
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import Step


class _Projections(NamedTuple):
    """Views of the input projections, each [tokens, key heads, channels]. Checkpoints call them q, k, v, z, b and a."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    output_gates: Tensor
    betas: Tensor
    time_steps: Tensor


class _Convolution(ShardedModule):
    """One causal filter for each channel of the queries, the keys and the values."""

    filters: list[Tensor]
    """[kernel_size, channels] for each of `row_ranges`, once the weights are bound."""

    def __init__(self, num_channels: int, kernel_size: int, row_ranges: Sequence[range]) -> None:
        super().__init__()
        self.row_ranges = row_ranges
        self.weight = declare_weight(num_channels, 1, kernel_size)

    def shard(self, materializer: Materializer) -> None:
        shards = (self.weight[rows.start : rows.stop, 0] for rows in self.row_ranges)
        self.filters = [materializer.tensor(shard).T.contiguous() for shard in shards]
        del self.weight


class DeltaNet(ShardedModule):
    """Qwen3-Next's recurrent layer, from and to [tokens, hidden_size]. A group of value heads shares each key head.

    If `stored_by_head`, the checkpoint has all that belongs to one key head together. Otherwise all queries come first.
    """

    def __init__(self, config: Config, context: Context, stored_by_head: bool) -> None:
        super().__init__()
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

        self.context = context
        self.stored_by_head = stored_by_head
        self.num_local_k_heads = len(local_k_heads)
        self.local_v_heads = channels(local_k_heads, group_size)
        self.group_size = group_size
        self.k_head_dim = k_head_dim
        self.v_head_dim = v_head_dim

        k_size = num_k_heads * k_head_dim
        v_size = num_v_heads * v_head_dim
        qkv_size = 2 * k_size + v_size
        k_channels = channels(local_k_heads, k_head_dim)
        v_channels = channels(self.local_v_heads, v_head_dim)
        qkv_ranges = [k_channels, shifted(k_channels, k_size), shifted(v_channels, 2 * k_size)]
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
        self.conv1d = _Convolution(qkv_size, kernel_size, qkv_ranges)
        self.A_log = declare_weight(num_v_heads)
        self.dt_bias = declare_weight(num_v_heads)
        self.norm = RMSNorm(context, v_head_dim, config.number("rms_norm_eps"))
        self.out_proj = Linear(v_size, hidden_size, columns=v_channels)
        conv_state_shape = (kernel_size - 1, sum(map(len, qkv_ranges)))
        recurrent_state_shape = (len(self.local_v_heads), k_head_dim, v_head_dim)
        self.cache = StateCache(context, conv_state_shape, recurrent_state_shape)

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "A_log", materializer, self.local_v_heads)
        shard_parameter(self, "dt_bias", materializer, self.local_v_heads)

    def forward(self, x: Tensor, cos_sin: Tensor, step: Step) -> Tensor:
        context = self.context
        plan = self.cache.plan(step)
        projected = project(context, context.buffers.delta_projected, x, *self._in_projs)
        if context.speculation:
            context.kernels.call(lambda: self._save_drafts(projected, plan))
        projections = self._split(projected)
        out = self._recur(projections, plan.segments)
        self.norm.in_place(out)
        by_key_head = out.view(projections.output_gates.shape)
        context.kernels.gated_activation(by_key_head, projections.output_gates, by_key_head, SILU)
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.out_proj))

    def commit_accepted(self, segments: Tensor) -> None:
        """Repeats the recurrence over the accepted part of the last step's drafts, and this time stores the state."""
        self._recur(self._split(self._projected_drafts), segments)

    def _save_drafts(self, projected: Tensor, plan: StatePlan) -> None:
        if plan.draft_token_indices is not None:
            self._projected_drafts = projected[plan.draft_token_indices]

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

    def _recur(self, projections: _Projections, segments: Tensor) -> Tensor:
        """Convolves in place, and returns the delta rule's output [tokens, value heads, v_head_dim]."""
        kernels = self.context.kernels
        conv_state, recurrent_state = self.cache.tensors
        sizes = [len(rows) for rows in self.conv1d.row_ranges]
        conv_states = conv_state.unflatten(1, (-1, sum(sizes))).split_with_sizes(sizes, dim=2)
        qkv = (projections.queries, projections.keys, projections.values)
        for x, filters, state in zip(qkv, self.conv1d.filters, conv_states, strict=True):
            heads_and_dim = x.shape[1:]
            kernels.causal_conv(x, filters.unflatten(1, heads_and_dim), state.unflatten(2, heads_and_dim), segments)

        out = self.context.buffers.delta_out(len(projections.queries), len(self.local_v_heads), self.v_head_dim)
        values = projections.values.unflatten(2, (self.group_size, -1))
        gates = DeltaGates(projections.betas, projections.time_steps, self.A_log, self.dt_bias)
        recurrent_state = recurrent_state.unflatten(1, (-1, self.k_head_dim, self.v_head_dim))
        kernels.delta_rule(out, projections.queries, projections.keys, values, gates, recurrent_state, segments)
        return out
