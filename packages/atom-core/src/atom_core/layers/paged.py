"""Attention over a cache that the host owns."""

from torch import Tensor, nn

from atom_core.layers.context import Context
from atom_core.runtime.cache import KVCacheSpec
from atom_core.runtime.step import CachePlan, Step


class PagedAttention(nn.Module):
    def __init__(self, context: Context, query_heads: int, spec: KVCacheSpec, scale: float) -> None:
        super().__init__()
        self.context = context
        self.query_heads = query_heads
        self.spec = spec
        self.scale = scale
        self.name = ""  # its path in the model, which sets it
        self._cache: tuple[Tensor, Tensor] | None = None

    def new_plan(self, page_size: int) -> CachePlan:
        return self.context.kernels.attention_plan(self.query_heads, self.spec.heads, page_size, self.spec.window)

    def bind(self, keys: Tensor, values: Tensor) -> None:
        for cache, width in ((keys, self.spec.key_width), (values, self.spec.value_width)):
            if cache.shape[2:] != (self.spec.heads, width) or cache.dtype != self.spec.dtype:
                raise ValueError(f"{self.name} needs {self.spec}, but got {cache.dtype} of shape {list(cache.shape)}.")
        self._cache = keys, values

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
        if self._cache is None:
            raise RuntimeError(f"No cache is bound to {self.name}.")
        kernels, plan = self.context.kernels, step.plans[self.name]
        for cache, rows in zip(self._cache, (keys, values), strict=True):
            kernels.write_cache(cache, rows, plan)
        out = self.context.buffer("attended", len(queries), self.query_heads, self.spec.value_width)
        kernels.attention(out, queries, *self._cache, plan, self.scale)
        return out
