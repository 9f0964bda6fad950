"""A cache that the host owns."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from atom_core.errors import UnsupportedError
from atom_core.layers.context import Context
from atom_core.parallel.groups import Group
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan, PagedBatch, Step


@dataclass(eq=False)
class ContextParallelPlan(CachePlan):
    """Each PCP rank stores the rows of all ranks, and attends for its own tokens."""

    pcp: Group
    writing: CachePlan
    reading: CachePlan

    def update(self, batch: PagedBatch) -> None:
        self.writing.update(
            PagedBatch(batch.query_starts[:1], batch.context_lens[:0], batch.page_table[:0], batch.slots)
        )
        own = self.pcp.uneven_share(len(batch.slots))
        self.reading.update(replace(batch, slots=batch.slots[own.start : own.stop]))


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
        """Store this step's rows, in the cache's first channels, and return the plan for reading them back."""
        if not self.tensors:
            raise RuntimeError(f"No cache is bound to {self.name}.")
        writing = reading = step.plans[self.name]
        if isinstance(both := reading, ContextParallelPlan):
            writing, reading, rows = both.writing, both.reading, tuple(map(self._gather, rows))
        for cache, new_rows in zip(self.tensors, rows, strict=True):
            self.context.kernels.write_cache(cache[..., : new_rows.shape[-1]], new_rows, writing)
        return reading

    def _gather(self, rows: Tensor) -> Tensor:
        pcp = self.context.groups.pcp
        role = f"gathered {rows.storage_offset()}"  # keys and values may have one shape
        out = self.context.buffer(role, len(rows), pcp.size, *rows.shape[1:]).flatten(0, 1)
        self.context.kernels.call(lambda: pcp.all_gather(out, rows))
        return out


class StateCache(PagedCache):
    def __init__(self, context: Context, *shapes: tuple[int, ...]) -> None:
        super().__init__(context, 0, CacheSpec("state", 1, tuple(map(math.prod, shapes)), torch.float32))
        if context.groups.pcp.size > 1:
            raise UnsupportedError(
                "ATOM's PCP cannot divide a prompt that a recurrent layer must read in order. Use TP instead."
            )

    def new_plan(self, page_size: int) -> CachePlan:
        return StatePlan(self.context.max_tokens, page_size, self.context.device)

    def bind(self, *tensors: Tensor) -> None:
        given = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        if given != [((width,), self.spec.dtype) for width in self.spec.widths]:
            raise ValueError(f"{self.name} needs {self.spec}, but got slots of {given}.")
        self.tensors = tensors

    def plan(self, step: Step) -> StatePlan:
        plan = step.plans[self.name]
        assert isinstance(plan, StatePlan)
        return plan
