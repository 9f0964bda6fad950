"""A cache that the host owns."""

from collections.abc import Hashable

from torch import Tensor, nn

from atom_core.layers.context import Context
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step


class PagedCache(nn.Module):
    def __init__(self, context: Context, query_heads: int, spec: CacheSpec) -> None:
        super().__init__()
        self.context = context
        self.query_heads = query_heads
        self.spec = spec
        self.name = ""  # its path in the model, which sets it
        self.tensors: tuple[Tensor, ...] = ()

    @property
    def plan_kind(self) -> Hashable:
        """Caches that agree on this, and have the same page table, share a plan."""
        return self.spec, self.query_heads

    def new_plan(self, page_size: int) -> CachePlan:
        return self.context.kernels.attention_plan(self.query_heads, self.spec.heads, page_size, self.spec.window)

    def bind(self, *tensors: Tensor) -> None:
        given = [(tuple(tensor.shape[2:]), tensor.dtype) for tensor in tensors]
        if given != [((self.spec.heads, width), self.spec.dtype) for width in self.spec.widths]:
            raise ValueError(f"{self.name} needs {self.spec}, but got rows of {given}.")
        self.tensors = tensors

    def write(self, step: Step, *rows: Tensor) -> CachePlan:
        """Store this step's rows, and return the plan for reading them back."""
        if not self.tensors:
            raise RuntimeError(f"No cache is bound to {self.name}.")
        for cache, new_rows in zip(self.tensors, rows, strict=True):
            self.context.kernels.write_cache(cache, new_rows, step.plans[self.name])
        return step.plans[self.name]
