"""Mamba-2 (Dao and Gu, 2024): a selective state-space layer."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.kernels.moe import SILU
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, MergedLinear, channels, project, shifted
from atom_core.layers.norm import ShardedRMSNorm
from atom_core.layers.recurrent.layer import RecurrentLayer
from atom_core.layers.recurrent.ops import ScanWeights, selective_scan
from atom_core.layers.recurrent.short_conv import ShortConv
from atom_core.runtime.step import Step


class MambaKeys(NamedTuple):
    """What a family's config calls each setting. The defaults are the spelling of Granite 4 and Falcon-H1."""

    num_heads: str = "mamba_n_heads"
    num_groups: str = "mamba_n_groups"
    state_size: str = "mamba_d_state"
    kernel_size: str = "mamba_d_conv"
    conv_bias: str = "mamba_conv_bias"
    in_bias: str = "mamba_proj_bias"
    out_bias: str = "mamba_proj_bias"
    activation: str = "hidden_act"


def respelled(values: Mapping[str, Any], keys: MambaKeys) -> dict[str, Any]:
    """Those of `values` that have a default name in `MambaKeys`, under a family's own."""
    return {own: values[usual] for usual, own in zip(MambaKeys(), keys, strict=True) if usual in values}


class MambaOptions(NamedTuple):
    """How a family's layer differs from the paper's."""

    keys: MambaKeys = MambaKeys()
    norm: Literal["after gate", "before gate"] | None = "after gate"
    multipliers: Sequence[float] = (1.0,) * 5
    """Of the input projection's parts: z, x, B, C and dt."""


class _Inputs(NamedTuple):
    gates: Tensor
    """[tokens, heads * head_dim]"""
    unfiltered: Tensor
    """x, B and C side by side, before their convolution."""
    time_steps: Tensor
    """[tokens, heads]"""


class _GroupedNorm(ShardedRMSNorm):
    """An RMSNorm over each group's channels. With no `num_local_groups`, there is one group that the ranks divide."""

    def __init__(self, context: Context, size: int, epsilon: float, local: range, num_local_groups: int) -> None:
        super().__init__(context, size, epsilon, local)
        self.num_local_groups = num_local_groups

    def normalize(self, out: Tensor, x: Tensor) -> None:
        """It may overwrite x."""
        kernels = self.context.kernels
        if not self.num_local_groups:
            self.in_place(x)
            kernels.scale(out, x)
            return
        by_group = (tensor.chunk(self.num_local_groups, dim=-1) for tensor in (out, x, self.weight))
        for own_out, own_x, weight in zip(*by_group, strict=True):
            kernels.rms_norm(own_out, own_x, weight, self.epsilon)


class Mamba2(RecurrentLayer[_Inputs]):
    """From and to [tokens, hidden_size], through `inner_size` channels. A group of heads shares each B and C."""

    def __init__(self, config: Config, context: Context, inner_size: int, options: MambaOptions) -> None:
        keys = options.keys
        config.require({keys.activation: ["silu", "swish"]})
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer(keys.num_heads)
        num_groups = config.integer(keys.num_groups)
        state_size = config.integer(keys.state_size)
        kernel_size = config.integer(keys.kernel_size, minimum=2)
        if inner_size % num_heads or num_heads % num_groups:
            reason = f"must divide the {inner_size} channels, and be a multiple of the {num_groups} groups"
            raise config.invalid(keys.num_heads, reason)
        head_dim = inner_size // num_heads
        tp = context.groups.tp
        local_heads = tp.share(num_heads, "Mamba heads")
        local_groups = range(1) if num_groups == 1 else tp.share(num_groups, "groups of Mamba heads")

        inner = channels(local_heads, head_dim)
        grouped = channels(local_groups, state_size)
        sizes = [inner_size, inner_size, num_groups * state_size, num_groups * state_size, num_heads]
        *starts, projected_size = accumulate(sizes, initial=0)
        parts = list(map(shifted, [inner, inner, grouped, grouped, local_heads], starts))
        filtered = [shifted(rows, -inner_size) for rows in parts[1:-1]]
        self.state_shape = (len(local_heads), state_size, head_dim)
        super().__init__(context, (kernel_size - 1, sum(map(len, filtered))), self.state_shape)

        self.options = options
        self.local_heads = local_heads
        self.part_sizes = list(map(len, parts))
        self.step_limits = _step_limits(config)
        self.in_proj = MergedLinear(hidden_size, projected_size, parts, config.flag(keys.in_bias, False))
        conv_bias = config.flag(keys.conv_bias, True)
        self.conv1d = ShortConv(context, sum(sizes[1:-1]), kernel_size, filtered, bias=conv_bias, silu=True)
        self.A_log = declare_weight(num_heads)
        self.dt_bias = declare_weight(num_heads)
        self.D = declare_weight(num_heads)
        self.norm = None
        if options.norm:
            self.norm = _GroupedNorm(context, inner_size, config.number("rms_norm_eps"), inner, num_groups // tp.size)
        self.out_proj = Linear(inner_size, hidden_size, config.flag(keys.out_bias, False), columns=inner)
        self._projected = context.buffers.named("mamba_projected")
        # Until it is normalized, the output could overflow float16.
        self._scanned = context.buffers.named("mamba_scanned", torch.float32)
        self._normalized = context.buffers.named("mamba_normalized")

    def shard(self, materializer: Materializer) -> None:
        for name in ("A_log", "dt_bias", "D"):
            shard_parameter(self, name, materializer, self.local_heads)

    def forward(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> Tensor:
        context = self.context
        projected = project(context, self._projected, x, self.in_proj)
        parts = projected.split_with_sizes(self.part_sizes, dim=1)
        for part, multiplier in zip(parts, self.options.multipliers, strict=True):
            if multiplier != 1:
                context.kernels.scale(part, part, multiplier)
        inputs = _Inputs(*projected.tensor_split([self.part_sizes[0], -self.part_sizes[-1]], dim=1))
        scanned = self.recur(inputs, step)
        out = self._normalized(*scanned.shape)
        if self.norm:
            self.norm.normalize(out, scanned)
        else:
            context.kernels.scale(out, scanned)
        if self.options.norm == "before gate":
            context.kernels.gated_activation(out, inputs.gates, out, SILU)
        return context.sum_over_tp(project(context, context.buffers.update, out, self.out_proj))

    def run_segments(self, inputs: _Inputs, segments: Tensor) -> Tensor:
        conv_state, scan_state = self.cache.tensors
        _, state_size, head_dim = self.state_shape
        self.conv1d(inputs.unfiltered, conv_state, segments)
        x, b, c = inputs.unfiltered.split_with_sizes(self.part_sizes[1:-1], dim=1)
        out = self._scanned(*x.shape)
        self.context.kernels.custom(
            selective_scan,
            out.unflatten(1, (-1, head_dim)),
            x.unflatten(1, (-1, head_dim)),
            b.unflatten(1, (-1, state_size)),
            c.unflatten(1, (-1, state_size)),
            inputs.time_steps,
            None if self.options.norm == "before gate" else inputs.gates.unflatten(1, (-1, head_dim)),
            ScanWeights(self.A_log, self.dt_bias, self.D, *self.step_limits),
            scan_state.unflatten(1, self.state_shape),
            segments,
        )
        return out


def _step_limits(config: Config) -> tuple[float, float]:
    """transformers saves an infinite one as an object."""
    key = config.first_of("mamba_dt_limit", "time_step_limit")
    config.used_keys.add(key)
    match config.values.get(key):
        case None:
            return 0.0, math.inf
        case [int() | float() as low, {"__float__": "Infinity"}] if 0 <= low < 2**63:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high and low < 2**63:
            return float(low), float(high) if high < 2**63 else math.inf
    raise config.invalid(key, "must be a lower and an upper limit, neither of them negative")
