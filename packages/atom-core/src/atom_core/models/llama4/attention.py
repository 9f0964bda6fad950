"""Llama 4's attention: within chunks and with RoPE, or to everything and with queries that grow."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.arguments import Growth
from atom_core.kernels.features import Feature
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.rope import RopeNames
from atom_core.layers.context import Context
from atom_core.layers.norm import UnitRMSNorm
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan


class QueryGrowth(nn.Module):
    """Llama 4's temperature, as a RoPE that turns nothing and only scales. It counts positions from 1."""

    def __init__(self, context: Context, head_dim: int, growth: Growth) -> None:
        super().__init__()
        self.context = context
        self.growth = growth
        self.frequencies = torch.zeros(head_dim // 2, dtype=torch.float32, device=context.device)
        self._cos_sin = context.buffers.new(torch.float32)

    def forward(self, positions: Tensor) -> Tensor:
        cos_sin = self._cos_sin(len(positions), 2, len(self.frequencies))
        self.context.kernels.rope_angles(cos_sin, positions, self.frequencies, 1.0, offset=1, growth=self.growth)
        return cos_sin


class ChunkedCache(PagedCache):
    """Its window does not slide, but starts at each multiple of its length. A host may treat it as a sliding one."""

    def __init__(self, context: Context, query_heads: int, spec: CacheSpec) -> None:
        super().__init__(context, query_heads, spec)
        context.require(Feature.CHUNKED_ATTENTION, "chunked attention")

    @property
    def plan_kind(self) -> Hashable:
        return "chunked", super().plan_kind

    def new_plan(self, page_size: int) -> CachePlan:
        assert self.spec.window
        return self.context.kernels.chunked_plan(self.query_heads, self.spec.num_kv_heads, page_size, self.spec.window)


class Llama4Attention(Attention):
    """Its window, if it has one, is a chunk. RoPE turns neighbouring channels, and any QK norm has no weight."""

    def __init__(
        self, config: Config, context: Context, chunk_size: int | None, rope: bool | RopeNames, has_qk_norm: bool
    ) -> None:
        bias = config.flag("attention_bias", False)
        qk_norm = UnitRMSNorm if has_qk_norm else None
        super().__init__(
            config, context, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm, window=chunk_size, rope=rope
        )
        self.interleaved = True

    def build_cache(self, spec: CacheSpec) -> PagedCache:
        return ChunkedCache(self.context, len(self.local_heads), spec) if spec.window else super().build_cache(spec)
