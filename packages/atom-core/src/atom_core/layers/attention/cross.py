"""Cross-attention, by which a decoder reads a recording's encoding."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.features import Feature
from atom_core.kernels.interface import Kernels
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.buffers import Buffer
from atom_core.layers.context import Context
from atom_core.layers.linear import project
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, PagedBatch, Step


class CrossPlan(CachePlan):
    """Lets every token see all `length` rows of its request's pages.

    To the kernels each token is a decode of its own, at the last row. They read common pages once for all such.
    """

    def __init__(
        self, length: int, page_size: int, max_tokens: int, write_plan: CachePlan, read_plan: CachePlan
    ) -> None:
        self.write_plan = write_plan
        self.read_plan = read_plan
        self._length = length
        self._page_size = page_size
        self._context_lens = torch.full((max_tokens,), length)
        self._query_starts = torch.arange(max_tokens + 1)

    def update(self, batch: PagedBatch) -> None:
        pages_by_token = batch.page_table.repeat_interleave(batch.query_starts.diff(), dim=0)
        num_tokens = len(pages_by_token)
        no_slots = torch.full_like(batch.slots, -1)
        self.read_plan.update(
            PagedBatch(self._query_starts[: num_tokens + 1], self._context_lens[:num_tokens], pages_by_token, no_slots)
        )

    def plan_decode(self, kernels: Kernels, pages_by_token: Tensor) -> None:
        """As `update`, by an op that can be replayed."""
        num_tokens = len(pages_by_token)
        lengths = self._context_lens[:num_tokens]
        kernels.plan_decode(
            self.read_plan, lengths, self._query_starts[: num_tokens + 1], pages_by_token, self._page_size
        )

    def plan_write(self, pages: Tensor) -> None:
        """Updates the `write_plan`, for all the rows of the request that has these pages."""
        rows = torch.arange(self._length)
        slots = pages[rows // self._page_size] * self._page_size + rows % self._page_size
        self.write_plan.update(PagedBatch(self._query_starts[:1], self._context_lens[:0], pages[None][:0], slots))

    def launch_shape(self) -> Hashable:
        return self.read_plan.launch_shape()


class CrossCache(PagedCache):
    """The keys and values of each request's recording. They are written once, before its first token."""

    def new_plan(self, page_size: int) -> CachePlan:
        write_plan = super().new_plan(page_size)
        read_plan = super().new_plan(page_size)
        return CrossPlan(self.spec.length, page_size, self.context.max_tokens, write_plan, read_plan)

    def fill(self, plan: CrossPlan, *rows: Tensor) -> None:
        """As `write`, after `plan_write`."""
        self._divide_by_scales(rows)
        self._store(rows, plan.write_plan)


class CrossAttention(Attention):
    """Queries come from the tokens, and keys and values from the `length` rows of an encoding."""

    cache: CrossCache

    def __init__(self, config: Config, context: Context, length: int, *, bias: bool) -> None:
        context.require(Feature.CROSS_ATTENTION, "attention to a recording")
        self.length = length
        super().__init__(config, context, qkv_bias=bias, output_bias=bias, rope=False)

    def build_cache(self, spec: CacheSpec) -> CrossCache:
        return CrossCache(self.context, len(self.local_heads), replace(spec, kind="cross", length=self.length))

    def shard(self, materializer: Materializer) -> None:
        """Its projections have different inputs, so they are not joined."""

    def fill_cache(self, encoding: Tensor, plan: CrossPlan, buffer: Buffer) -> None:
        """From `encoding` [length, hidden_size], after `plan_write`. `buffer` must have room for that many rows."""
        projected = project(self.context, buffer, encoding, self.k_proj, self.v_proj)
        keys, values = projected.unflatten(1, (-1, self.head_dim)).chunk(2, dim=1)
        self.cache.fill(plan, keys, values)

    def forward(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> Tensor:
        context = self.context
        plan = self.cache.bound_plan(step)
        assert isinstance(plan, CrossPlan)
        queries = project(context, context.buffers.queries, x, self.q_proj).unflatten(1, (-1, self.head_dim))
        out = self.attend_to_cache(queries, plan.read_plan)
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.o_proj))
