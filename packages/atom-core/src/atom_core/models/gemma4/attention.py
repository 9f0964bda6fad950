"""Gemma 4's attention, which saves cache: values may be made from keys, and later layers read an earlier one's."""

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.rope import CosSin, RopeNames
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm, UnitRMSNorm
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step


class _WindowedImagesCache(PagedCache):
    """An image's tokens see the later ones only in layers that have a window."""

    def new_plan(self, page_size: int) -> CachePlan:
        plan = super().new_plan(page_size)
        plan.stays_causal = self.spec.window is None
        return plan


class NormedAttention(Attention):
    """Queries, keys and values all have a norm, and scores no scale. With `values_from_keys` there is no `v_proj`."""

    def __init__(
        self, config: Config, context: Context, window: int | None, rope: RopeNames, values_from_keys: bool
    ) -> None:
        bias = config.flag("attention_bias", False)
        super().__init__(
            config, context, qkv_bias=bias, output_bias=bias, qk_norm=RMSNorm, window=window, scale=1.0, rope=rope
        )
        self.v_norm = UnitRMSNorm(context, self.head_dim, config.number("rms_norm_eps"))
        if values_from_keys:
            del self.v_proj
            self.inputs = (self.q_proj, self.k_proj, self.k_proj)

    def build_cache(self, spec: CacheSpec) -> PagedCache:
        return _WindowedImagesCache(self.context, len(self.local_heads), spec)

    def finish_keys_and_values(self, keys: Tensor, values: Tensor) -> None:
        self.v_norm.in_place(values)


class SharedCacheAttention(nn.Module):
    """Has only queries of its own. It attends as its `source` does, to that layer's cache."""

    def __init__(self, config: Config, context: Context, source: Attention) -> None:
        super().__init__()
        if source.cache is None:
            raise config.invalid("is_causal", "layers can share only the cache of causal attention")
        bias = config.flag("attention_bias", False)
        hidden_size = source.q_proj.in_features
        q_size = source.q_proj.out_features
        self.context = context
        self._source = [source]  # in a list, or it would become a part of this module
        self.q_proj = Linear(hidden_size, q_size, bias, rows=source.q_proj.rows)
        self.q_norm = RMSNorm(context, source.head_dim, config.number("rms_norm_eps"))
        self.o_proj = Linear(q_size, hidden_size, bias, columns=source.o_proj.columns)

    def forward(self, x: Tensor, cos_sin: CosSin, step: Step) -> Tensor:
        context = self.context
        (source,) = self._source
        angles = source.angles(cos_sin).queries
        assert source.cache
        assert angles is not None
        queries = project(context, context.buffers.queries, x, self.q_proj).unflatten(1, (-1, source.head_dim))
        self.q_norm.in_place(queries)
        context.kernels.rope(queries, angles)
        out = source.attend_to_cache(queries, source.cache.read_plan(step))
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.o_proj))
