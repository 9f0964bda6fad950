"""MiniMax-M3's attention, in which each KV head of a token reads only some blocks of the context."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.features import Feature
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, channels, project
from atom_core.layers.norm import OffsetRMSNorm
from atom_core.models.minimax.ops import KeyBlocks, block_attention, block_topk
from atom_core.runtime.step import CachePlan, Step


class IndexShape(NamedTuple):
    """The sizes of a `BlockIndexer`."""

    head_dim: int
    blocks: KeyBlocks
    top_k: int


class BlockIndexer(nn.Module):
    """Has a query for each KV head, and one key that they share."""

    def __init__(self, config: Config, context: Context, shape: IndexShape, local_heads: range) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        q_size = config.integer("num_key_value_heads") * shape.head_dim
        self.context = context
        self.shape = shape
        self.q_proj = Linear(hidden_size, q_size, rows=channels(local_heads, shape.head_dim), min_bits=8)
        self.k_proj = Linear(hidden_size, shape.head_dim, min_bits=8)
        self.q_norm = OffsetRMSNorm(context, shape.head_dim, config.number("rms_norm_eps"))
        self.k_norm = OffsetRMSNorm(context, shape.head_dim, config.number("rms_norm_eps"))

    def forward(self, topk_blocks: Tensor, x: Tensor, cos_sin: Tensor, key_cache: Tensor, plan: CachePlan) -> None:
        context = self.context
        projected = project(context, context.buffers.index_queries, x, self.q_proj, self.k_proj)
        heads = projected.unflatten(1, (-1, self.shape.head_dim))
        queries, key = heads.tensor_split([-1], dim=1)
        self.q_norm.in_place(queries)
        self.k_norm.in_place(key)
        context.kernels.rope(heads, cos_sin)
        context.kernels.write_cache(key_cache, key.expand_as(queries), plan)
        context.kernels.custom(block_topk, topk_blocks, queries, key_cache, plan, self.shape.blocks)


class BlockSparseAttention(Attention):
    """Each cached key is followed by the indexer's, so that a host sees an ordinary cache.

    A layer that is not `sparse` has the same rows, since some hosts give all layers one shape.
    """

    is_sparse = True
    overrides_agree_with_write_cache = True

    def __init__(self, config: Config, context: Context, shape: IndexShape, sparse: bool) -> None:
        super().__init__(config, context, qk_norm=OffsetRMSNorm)
        context.require(Feature.CUSTOM_OPS, "block-sparse attention")
        if self.cache is None:
            raise config.invalid("is_causal", "ATOM has only causal attention for this architecture")
        widths = (self.head_dim + shape.head_dim, self.head_dim)
        self.cache.spec = replace(self.cache.spec, widths=widths, dtype=context.dtype)
        self.indexer = BlockIndexer(config, context, shape, self.local_kv_heads) if sparse else None

    def forward(self, x: Tensor, cos_sin: CosSin, step: Step) -> Tensor:
        self._index(x, cos_sin, step)
        return super().forward(x, cos_sin, step)

    def write_cache(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> None:
        self._index(x, cos_sin, step)
        super().write_cache(x, cos_sin, step)

    def attend_to_cache(self, queries: Tensor, plan: CachePlan) -> Tensor:
        if not self.indexer:
            return super().attend_to_cache(queries, plan)
        assert self.cache
        key_cache, values = self.cache.tensors
        keys = key_cache[..., : self.head_dim]
        out = self.context.buffers.attention_out(*queries.shape)
        topk_blocks = self._topk_blocks(len(queries))
        block_size = self.indexer.shape.blocks.size
        self.context.kernels.custom(
            block_attention, out, queries, keys, values, plan, self.scale, topk_blocks, block_size
        )
        return out

    def _index(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> None:
        if self.indexer:
            assert self.cache
            index_keys = self.cache.tensors[0][..., self.head_dim :]
            self.indexer(self._topk_blocks(len(x)), x, cos_sin, index_keys, self.cache.read_plan(step))

    def _topk_blocks(self, num_tokens: int) -> Tensor:
        assert self.indexer
        return self.context.buffers.topk_indices(num_tokens, len(self.local_kv_heads), self.indexer.shape.top_k)
