"""A layer's cache, which the host allocates and owns."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from torch import Tensor

from atom_core.checkpoint.cache_scales import claim_cache_scale, read_cache_scale
from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.kernels.arguments import Angles, HeadNorms
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.buffers import Buffer
from atom_core.layers.context import Context
from atom_core.parallel.groups import Group
from atom_core.runtime.cache import FP8, CacheSpec
from atom_core.runtime.step import CachePlan, PagedBatch, Step


@dataclass(eq=False)
class ContextParallelPlan(CachePlan):
    """Each PCP rank stores the rows of all ranks, and attends for its own tokens."""

    pcp: Group
    write_plan: CachePlan
    read_plan: CachePlan

    def update(self, batch: PagedBatch) -> None:
        only_slots = PagedBatch(
            query_starts=batch.query_starts[:1],
            context_lens=batch.context_lens[:0],
            page_table=batch.page_table[:0],
            slots=batch.slots,
        )
        self.write_plan.update(only_slots)
        local_tokens = self.pcp.uneven_share(len(batch.slots))
        self.read_plan.update(replace(batch, slots=batch.slots[local_tokens.start : local_tokens.stop]))

    def launch_shape(self) -> Hashable:
        return self.write_plan.launch_shape(), self.read_plan.launch_shape()


class PagedCache(SelfLoading):
    """Declares a cache by its spec, and holds the host's tensors of [pages, page_size, num_kv_heads, width].

    Each holds its rows divided by one of `scales`, which are 1 unless the cache is FP8 and the checkpoint has them.
    """

    def __init__(self, context: Context, query_heads: int, spec: CacheSpec) -> None:
        super().__init__()
        self.context = context
        self.query_heads = query_heads
        self.spec = spec
        self.name = ""  # its path in the model, which sets it
        self.tensors: tuple[Tensor, ...] = ()
        self.scales = [1.0] * len(spec.widths)

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if self.spec.dtype != FP8:
            return None
        names = [claim_cache_scale(claims, path.rpartition(".")[0], part) for part in "kv"[: len(self.scales)]]

        def bind(fetch: Fetch) -> None:
            self.scales = [read_cache_scale(fetch, name) for name in names]

        return bind

    def shard(self, materializer: Materializer) -> None:
        """It has no weights."""

    @property
    def plan_kind(self) -> Hashable:
        """Caches that agree on this, and have the same page table, share a plan."""
        return self.spec, self.query_heads

    def new_plan(self, page_size: int) -> CachePlan:
        spec = self.spec
        return self.context.kernels.attention_plan(self.query_heads, spec.num_kv_heads, page_size, spec.window)

    def bind(self, *tensors: Tensor) -> None:
        if self.spec.dtype == FP8:  # which a host may hold as bytes, or as its device's own kind of FP8
            tensors = tuple(tensor.view(FP8) if tensor.itemsize == 1 else tensor for tensor in tensors)
        given = [(tuple(tensor.shape[2:]), tensor.dtype) for tensor in tensors]
        if given != [((self.spec.num_kv_heads, width), self.spec.dtype) for width in self.spec.widths]:
            raise ValueError(f"{self.name} needs {self.spec}, but got rows of {given}.")
        self.tensors = tensors

    @property
    def stores_as_given(self) -> bool:
        """Whether `write` neither scales its rows nor gathers other ranks'."""
        return self.context.groups.pcp.size == 1 and self.scales.count(1) == len(self.scales)

    def bound_plan(self, step: Step) -> CachePlan:
        """The step's plan for this cache, which must have its memory by now."""
        if not self.tensors:
            raise RuntimeError(f"No cache is bound to {self.name}.")
        return step.plans[self.name]

    def write(self, step: Step, *rows: Tensor) -> CachePlan:
        """Stores this step's rows, in the cache's first channels, and returns the plan for reading them back.

        It may change `rows`.
        """
        plan = self.bound_plan(step)
        self._divide_by_scales(rows)
        if not isinstance(plan, ContextParallelPlan):
            self._store(rows, plan)
            return plan
        self._store(tuple(map(self._gather, rows, self.context.buffers.gathered_for_cache)), plan.write_plan)
        return plan.read_plan

    def rope_and_write(
        self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, norms: HeadNorms | None, angles: Angles
    ) -> CachePlan:
        """Normalizes and rotates queries and keys in place, and then is `write`. A back end may do it all at once."""
        kernels = self.context.kernels
        if not self.stores_as_given or angles.queries is not angles.keys:
            kernels.norm_and_rope(queries, keys, norms, angles)
            return self.write(step, keys, values)
        plan = self.bound_plan(step)
        key_cache, value_cache = self.tensors
        key_cache = key_cache[..., : keys.shape[-1]]
        kernels.rope_and_cache(
            queries, keys, values, norms, angles.keys, angles.interleaved, key_cache, value_cache, plan
        )
        return plan

    def read_plan(self, step: Step) -> CachePlan:
        """What `write` returns, for a layer that reads another's cache."""
        plan = step.plans[self.name]
        return plan.read_plan if isinstance(plan, ContextParallelPlan) else plan

    def narrowed(self, step: Step, wanted: Tensor) -> Step:
        """A step in which these tokens alone read this cache, once their rows are written."""
        plan = self.new_plan(page_size=self.tensors[0].shape[1])
        self.context.kernels.narrow_plan(plan, self.bound_plan(step), wanted)
        return replace(step, plans={self.name: plan})

    def rescale_output(self, out: Tensor) -> None:
        """Makes up for the scale of the values that attention has summed into `out`."""
        if self.scales[-1] != 1:
            self.context.kernels.scale(out, out, self.scales[-1])

    def _divide_by_scales(self, rows: tuple[Tensor, ...]) -> None:
        for new_rows, scale in zip(rows, self.scales, strict=True):
            if scale != 1:
                self.context.kernels.scale(new_rows, new_rows, 1 / scale)

    def _store(self, rows: tuple[Tensor, ...], plan: CachePlan) -> None:
        for cache, new_rows in zip(self.tensors, rows, strict=True):
            self.context.kernels.write_cache(cache[..., : new_rows.shape[-1]], new_rows, plan)

    def _gather(self, rows: Tensor, buffer: Buffer) -> Tensor:
        pcp = self.context.groups.pcp
        out = buffer(len(rows), pcp.size, *rows.shape[1:]).flatten(0, 1)
        self.context.kernels.call(lambda: pcp.all_gather(out, rows))
        return out


class CachingAttention(ShardedModule):
    """Attention in which a token needs nothing of the others but their rows in its `cache`."""

    cache: PagedCache | None

    @property
    def can_narrow(self) -> bool:
        """Whether `write_cache` for all tokens, and then a `narrowed` step, can take the place of a whole one."""
        return self.cache is not None

    def write_cache(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> None:
        """Only what `forward` leaves in the cache."""
        raise NotImplementedError
