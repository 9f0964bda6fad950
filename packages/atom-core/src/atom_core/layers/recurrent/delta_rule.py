"""What the layers that are built on the delta rule share. They have a state of fixed size in place of a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.arguments import DeltaGates
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.recurrent.layer import RecurrentLayer


class DeltaInputs(NamedTuple):
    """What the recurrence reads. Each is [tokens, key heads, channels]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    time_steps: Tensor


class Convolution(SelfLoading):
    """One causal filter for each channel of the queries, the keys and the values."""

    filters: list[Tensor]
    """[kernel_size, channels] for each of `row_ranges`, once the weights are bound."""

    def __init__(self, num_channels: int, kernel_size: int, row_ranges: Sequence[range]) -> None:
        super().__init__()
        self.row_ranges = row_ranges
        self.weight = declare_weight(num_channels, 1, kernel_size)

    def claim(self, claims: Claims, path: str) -> Binder | None:
        """Kimi stores the three kinds of filter apart."""
        parent, _, name = path.rpartition(".")
        names = [f"{parent}.{part}_{name}.weight" for part in "qkv"]
        if names[0] not in claims.stored:
            return None
        for part in names:
            claims.take(part, FLOAT_DTYPES, (len(self.weight) // 3, *self.weight.shape[1:]))

        def bind(fetch: Fetch) -> None:
            self.weight = nn.Parameter(torch.cat([fetch(part) for part in names]), requires_grad=False)

        return bind

    def shard(self, materializer: Materializer) -> None:
        shards = (self.weight[rows.start : rows.stop, 0] for rows in self.row_ranges)
        self.filters = [materializer.tensor(shard).T.contiguous() for shard in shards]
        del self.weight


class DeltaRuleLayer(RecurrentLayer[DeltaInputs]):
    """A short convolution, and then the delta rule. The shape of a head's state is [k_head_dim, v_head_dim]."""

    def __init__(self, context: Context, conv1d: Convolution, state_shape: tuple[int, int, int]) -> None:
        conv_state_shape = (conv1d.weight.shape[2] - 1, sum(map(len, conv1d.row_ranges)))
        super().__init__(context, conv_state_shape, state_shape)
        self.conv1d = conv1d
        self.state_shape = state_shape

    def gates(self, inputs: DeltaInputs) -> DeltaGates:
        raise NotImplementedError

    def run_segments(self, inputs: DeltaInputs, segments: Tensor) -> Tensor:
        """The delta rule's output [tokens, value heads, v_head_dim]."""
        kernels = self.context.kernels
        conv_state, recurrent_state = self.cache.tensors
        sizes = [len(rows) for rows in self.conv1d.row_ranges]
        conv_states = conv_state.unflatten(1, (-1, sum(sizes))).split_with_sizes(sizes, dim=2)
        qkv = (inputs.queries, inputs.keys, inputs.values)
        for x, filters, state in zip(qkv, self.conv1d.filters, conv_states, strict=True):
            heads_and_dim = x.shape[1:]
            kernels.causal_conv(x, filters.unflatten(1, heads_and_dim), state.unflatten(2, heads_and_dim), segments)

        num_v_heads, _, v_head_dim = self.state_shape
        out = self.context.buffers.delta_out(len(inputs.queries), num_v_heads, v_head_dim)
        values = inputs.values.unflatten(2, (-1, v_head_dim))
        recurrent_state = kernels.layout.state_view(recurrent_state, *self.state_shape)
        kernels.delta_rule(out, inputs.queries, inputs.keys, values, self.gates(inputs), recurrent_state, segments)
        return out
