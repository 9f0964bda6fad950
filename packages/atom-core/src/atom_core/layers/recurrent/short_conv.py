"""A short convolution over time, as Mamba-2 and LFM2 have."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.kernels.features import Feature
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.recurrent.ops import short_conv

_BLOCK_CHANNELS = 256
"""The most that a thread takes at once."""


class ShortConv(ShardedModule):
    """One causal filter for each channel. A rank keeps the channels of its `row_ranges`, side by side."""

    def __init__(
        self,
        context: Context,
        num_channels: int,
        kernel_size: int,
        row_ranges: Sequence[range],
        *,
        bias: bool,
        silu: bool,
    ) -> None:
        super().__init__()
        context.require(Feature.CUSTOM_OPS, "Mamba-2 and short convolutions")
        self.context = context
        self.row_ranges = row_ranges
        self.silu = silu
        self.weight = declare_weight(num_channels, 1, kernel_size)
        self.bias = declare_weight(num_channels) if bias else None
        num_local_channels = sum(map(len, row_ranges))
        block_size = math.gcd(num_local_channels, _BLOCK_CHANNELS)
        self._blocks = (num_local_channels // block_size, block_size)

    def shard(self, materializer: Materializer) -> None:
        def local(whole: Tensor) -> Tensor:
            shards = [materializer.tensor(whole[rows.start : rows.stop]) for rows in self.row_ranges]
            return torch.cat(shards).movedim(0, -1).contiguous().view(*whole.shape[1:], *self._blocks)

        self._filters = local(self.weight[:, 0])
        self._bias = None if self.bias is None else local(self.bias)
        del self.weight, self.bias

    def forward(self, x: Tensor, state: Tensor, segments: Tensor) -> None:
        """In place on x [tokens, channels]. `state` [slots, size] holds each request's last kernel_size - 1 inputs."""
        history = state.unflatten(1, (len(self._filters) - 1, *self._blocks))
        by_block = x.unflatten(1, self._blocks)
        self.context.kernels.custom(short_conv, by_block, self._filters, self._bias, self.silu, history, segments)
