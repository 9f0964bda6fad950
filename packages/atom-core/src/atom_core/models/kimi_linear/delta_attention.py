"""Kimi Delta Attention (Kimi Team, 2025): the delta rule, with a decay for each channel of a key."""

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.kernels.arguments import DeltaGates
from atom_core.kernels.features import Feature
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, channels, project, shifted
from atom_core.layers.norm import RMSNorm
from atom_core.layers.recurrent.delta_rule import Convolution, DeltaInputs, DeltaRuleLayer
from atom_core.runtime.step import Step


class _Rates(SelfLoading):
    """One for each head. Kimi-K3 stores them padded to a head's width."""

    def __init__(self, num_heads: int, head_dim: int, local_heads: range) -> None:
        super().__init__()
        self.local_heads = local_heads
        self.padded_shape = (max(num_heads, head_dim),)
        self.weight = declare_weight(num_heads)

    def claim(self, claims: Claims, path: str) -> Binder:
        is_padded = path in claims.stored and claims.stored[path].shape == self.padded_shape
        claims.take(path, FLOAT_DTYPES, self.padded_shape if is_padded else tuple(self.weight.shape), loose=True)

        def bind(fetch: Fetch) -> None:
            self.weight = nn.Parameter(fetch(path).flatten(), requires_grad=False)

        return bind

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "weight", materializer, self.local_heads)


class KimiDeltaAttention(DeltaRuleLayer):
    """From and to [tokens, hidden_size]. The decays have a projection of low rank, and so may the output's gate."""

    def __init__(self, config: Config, context: Context) -> None:
        context.require(Feature.DECAY_BY_CHANNEL, "Kimi Delta Attention")
        section = config.section("linear_attn_config")
        num_heads = section.integer("num_heads", config.integer("linear_num_heads"))
        head_dim = section.integer("head_dim", config.integer("linear_head_dim"))
        kernel_size = section.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim"))
        hidden_size = config.integer("hidden_size")
        size = num_heads * head_dim
        local_heads = context.groups.tp.share(num_heads, "delta-net heads")
        rows = channels(local_heads, head_dim)
        conv1d = Convolution(3 * size, kernel_size, [shifted(rows, part * size) for part in range(3)])
        super().__init__(context, conv1d, state_shape=(len(local_heads), head_dim, head_dim))

        self.min_log_decay = section.negative_number("gate_lower_bound", 0.0)
        self.q_proj = Linear(hidden_size, size, rows=rows)
        self.k_proj = Linear(hidden_size, size, rows=rows)
        self.v_proj = Linear(hidden_size, size, rows=rows)
        self.b_proj = Linear(hidden_size, num_heads, rows=local_heads, min_bits=16)
        self.f_a_proj = Linear(hidden_size, head_dim, min_bits=16)
        self.f_b_proj = Linear(head_dim, size, rows=rows, min_bits=16)
        self.g_b_proj = None
        if section.flag("use_full_rank_gate", False):
            self.g_proj = gate_input = Linear(hidden_size, size, rows=rows)
        else:
            self.g_a_proj = gate_input = Linear(hidden_size, head_dim)
            self.g_b_proj = Linear(head_dim, size, rows=rows)
        self._inputs = (self.q_proj, self.k_proj, self.v_proj, self.b_proj, self.f_a_proj, gate_input)
        self.A_log = _Rates(num_heads, head_dim, local_heads)
        self.dt_bias = declare_weight(size)
        self.o_norm = RMSNorm(context, head_dim, config.number("rms_norm_eps"))
        self.o_proj = Linear(size, hidden_size, columns=rows)
        self._delta_time_steps = context.buffers.named("delta_time_steps", torch.float32)
        self._delta_output_gates = context.buffers.named("delta_output_gates")

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "dt_bias", materializer, self.q_proj.rows)

    def gates(self, inputs: DeltaInputs) -> DeltaGates:
        dt_bias = self.dt_bias.view(inputs.time_steps.shape[1:])
        return DeltaGates(inputs.betas, inputs.time_steps, self.A_log.weight, dt_bias, self.min_log_decay)

    def forward(self, x: Tensor, cos_sin: None, step: Step) -> Tensor:
        context = self.context
        projected = project(context, context.buffers.delta_projected, x, *self._inputs)
        sizes = [linear.local_out_features for linear in self._inputs]
        queries, keys, values, betas, low_rank_steps, output_gates = projected.split_with_sizes(sizes, dim=1)
        time_steps = project(context, self._delta_time_steps, low_rank_steps, self.f_b_proj)
        if self.g_b_proj:
            output_gates = project(context, self._delta_output_gates, output_gates, self.g_b_proj)

        num_heads = self.b_proj.local_out_features
        by_head = (part.unflatten(1, (num_heads, -1)) for part in (queries, keys, values, betas, time_steps))
        out = self.recur(DeltaInputs(*by_head), step)
        self.o_norm.in_place(out)
        context.kernels.sigmoid_gate(out.flatten(1), output_gates)
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.o_proj))
