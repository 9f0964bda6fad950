"""The gated delta net: attention's stand-in, with a state of fixed size."""

from collections.abc import Sequence

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.keeping import Keeper, Keeping, keep_parameter
from atom_core.kernels.interface import DeltaGates
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, PartedLinear, channels, project
from atom_core.layers.norm import RMSNorm
from atom_core.layers.paged import StateCache
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import Step


class _Convolution(Keeping):
    """One filter for each channel of the queries, the keys and the values."""

    def __init__(self, width: int, taps: int, parts: Sequence[range]) -> None:
        super().__init__()
        self.parts = parts
        self.weight = declare_weight(width, 1, taps)

    def keep(self, keeper: Keeper) -> None:
        self.taps = [keeper.tensor(self.weight[rows.start : rows.stop, 0]).T.contiguous() for rows in self.parts]
        del self.weight


class DeltaNet(Keeping):
    def __init__(self, config: Config, context: Context, by_head: bool) -> None:
        """`by_head` checkpoints store all that belongs to one key head together. Others store all queries first."""
        super().__init__()
        keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        heads, value_heads, depth, width, taps = (config.integer(f"linear_{key}") for key in keys)
        if value_heads % heads:
            raise config.invalid("linear_num_key_heads", f"must divide the {value_heads} value heads")
        hidden, group, own = (
            config.integer("hidden_size"),
            value_heads // heads,
            context.groups.tp.share(heads, "delta-net heads"),
        )
        self.context, self.by_head, self.own_values = context, by_head, channels(own, group)
        self.heads, self.group, self.depth, self.width = len(own), group, depth, width

        mixed, own_keys, own_outputs = (
            heads * (2 * depth + group * width),
            channels(own, depth),
            channels(own, group * width),
        )
        starts = zip((0, heads * depth, 2 * heads * depth), (own_keys, own_keys, own_outputs), strict=True)
        parts = [range(start + rows.start, start + rows.stop) for start, rows in starts]
        if by_head:
            self.in_proj_qkvz = Linear(
                hidden, mixed + value_heads * width, rows=channels(own, 2 * depth + 2 * group * width)
            )
            self.in_proj_ba = Linear(hidden, 2 * value_heads, rows=channels(own, 2 * group), least_bits=16)
        else:
            self.in_proj_qkv = PartedLinear(hidden, mixed, parts)
            self.in_proj_z = Linear(hidden, value_heads * width, rows=own_outputs)
            self.in_proj_b, self.in_proj_a = (
                Linear(hidden, value_heads, rows=self.own_values, least_bits=16) for _ in range(2)
            )
        self.conv1d = _Convolution(mixed, taps, parts)
        self.A_log, self.dt_bias = declare_weight(value_heads), declare_weight(value_heads)
        self.norm = RMSNorm(context, width, config.number("rms_norm_eps"))
        self.out_proj = Linear(value_heads * width, hidden, columns=own_outputs)
        self.cache = StateCache(context, (taps - 1, sum(map(len, parts))), (len(self.own_values), depth, width))

    def keep(self, keeper: Keeper) -> None:
        for name in ("A_log", "dt_bias"):
            keep_parameter(self, name, keeper, self.own_values)

    def forward(self, x: Tensor, angles: Tensor, step: Step) -> Tensor:
        context, plan = self.context, self.cache.plan(step)
        if self.by_head:
            projected = project(context, "delta", x, self.in_proj_qkvz, self.in_proj_ba)
        else:
            projected = project(context, "delta", x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        if context.speculation:
            context.kernels.call(lambda: self._hold(projected, plan))
        out, output_gates = self._recall(projected, plan.runs)
        self.norm.in_place(out)
        by_key_head = out.view(output_gates.shape)
        context.kernels.gated_silu(by_key_head, output_gates, by_key_head)
        return context.sum_over_tp(project(context, "update", out.flatten(1), self.out_proj))

    def settle(self, runs: Tensor) -> None:
        self._recall(self._tentative, runs)

    def _hold(self, projected: Tensor, plan: StatePlan) -> None:
        if plan.tentative_tokens is not None:
            self._tentative = projected[plan.tentative_tokens]

    def _split(self, projected: Tensor) -> Sequence[Tensor]:
        """Queries, keys, values, output gates, betas and steps, each as [tokens, key heads, channels]."""
        sizes = [self.depth] * 2 + [self.group * self.width] * 2 + [self.group] * 2
        cuts = [sum(sizes[:4]), sum(sizes[4:])] if self.by_head else sizes
        parts = projected.split_with_sizes([self.heads * size for size in cuts], 1)
        heads = [part.unflatten(1, (self.heads, size)) for part, size in zip(parts, cuts, strict=True)]
        if self.by_head:
            return *heads[0].split_with_sizes(sizes[:4], 2), *heads[1].split_with_sizes(sizes[4:], 2)
        return heads

    def _recall(self, projected: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        kernels, (history, memory) = self.context.kernels, self.cache.tensors
        queries, keys, values, output_gates, betas, steps = self._split(projected)
        widths = [len(rows) for rows in self.conv1d.parts]
        histories = history.unflatten(1, (-1, sum(widths))).split_with_sizes(widths, 2)
        for part, taps, before in zip((queries, keys, values), self.conv1d.taps, histories, strict=True):
            kernels.causal_conv(part, taps.unflatten(1, part.shape[1:]), before.unflatten(2, part.shape[1:]), runs)

        out = self.context.buffer("recalled", len(projected), self.heads * self.group, self.width)
        gates = DeltaGates(betas, steps, self.A_log, self.dt_bias)
        memory = memory.unflatten(1, (-1, self.depth, self.width))
        kernels.delta_rule(out, queries, keys, values.unflatten(2, (self.group, -1)), gates, memory, runs)
        return out, output_gates
