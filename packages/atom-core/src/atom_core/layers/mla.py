"""Multi-head latent attention."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.interface import Cached, LatentShape
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, channels, project
from atom_core.layers.norm import LayerNorm, RMSNorm
from atom_core.layers.paged import PagedCache
from atom_core.layers.rope import latent_softmax_gain
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step

# DeepSeek's own code and transformers use this for the two inner norms, whatever rms_norm_eps says.
_INNER_EPSILON = 1e-6


class LatentCache(PagedCache):
    def __init__(self, context: Context, shape: LatentShape, selects: int, index_width: int) -> None:
        """An indexer's keys follow the latent in the same rows, so that a host sees one kind of cache."""
        spec = CacheSpec("latent", 1, (shape.rank + shape.rope + index_width,), context.dtype)
        super().__init__(context, shape.heads, spec)
        self.shape, self.selects = shape, selects

    @property
    def plan_kind(self) -> Hashable:
        return self.shape

    def new_plan(self, page_size: int) -> CachePlan:
        return self.context.kernels.latent_plan(self.shape, page_size, self.selects)


class Indexer(nn.Module):
    """Chooses the rows that each token attends to."""

    def __init__(self, config: Config, context: Context, interleaved: bool) -> None:
        super().__init__()
        hidden, heads, width = map(config.integer, ("hidden_size", "index_n_heads", "index_head_dim"))
        self.context, self.interleaved = context, interleaved
        self.wq_b = Linear(config.integer("q_lora_rank"), heads * width)
        self.wk = Linear(hidden, width)
        self.k_norm = LayerNorm(context, width, _INNER_EPSILON)
        self.weights_proj = Linear(hidden, heads, least_bits=16)

    def finish_keys(self, keys: Tensor, angles: Tensor) -> None:
        self.context.kernels.rope(self.k_norm(keys, keys), angles, self.interleaved)

    def forward(self, selected: Tensor, x: Tensor, low_rank: Tensor, angles: Tensor, keys: Cached) -> None:
        queries = project(self.context, "index_queries", low_rank, self.wq_b).unflatten(1, (-1, self.wk.outputs))
        self.context.kernels.rope(queries, angles, self.interleaved)
        weights = project(self.context, "index_weights", x, self.weights_proj, dtype=torch.float32)
        self.context.kernels.select_rows(selected, queries, weights, keys)


class LatentAttention(nn.Module):
    def __init__(self, config: Config, context: Context, sparse: bool = False, indexer: Indexer | None = None) -> None:
        """A sparse layer with no indexer uses the selection of the last layer that had one."""
        super().__init__()
        keys = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        heads, rank, nope, rope, value = map(config.integer, keys)
        own = context.groups.tp.share(heads, "attention heads")
        self.shape = LatentShape(len(own), rank, nope, rope, value)
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", False)
        self.context = context
        self.scale = (nope + rope) ** -0.5 * latent_softmax_gain(config)
        self.interleaved = config.flag("rope_interleave", True)

        self.query_rank = config.integer("q_lora_rank", 0)
        if self.query_rank:
            self.q_a_proj = Linear(hidden, self.query_rank, bias)
            self.q_a_layernorm = RMSNorm(context, self.query_rank, _INNER_EPSILON)
            self.q_b_proj = Linear(self.query_rank, heads * (nope + rope), rows=channels(own, nope + rope))
        else:
            self.q_proj = Linear(hidden, heads * (nope + rope), rows=channels(own, nope + rope))
        self.kv_a_proj_with_mqa = Linear(hidden, rank + rope, bias)
        self.kv_a_layernorm = RMSNorm(context, rank, _INNER_EPSILON)
        self.kv_b_proj = Linear(rank, heads * (nope + value), rows=channels(own, nope + value))
        self.o_proj = Linear(heads * value, hidden, bias, columns=channels(own, value))
        self.indexer = indexer
        selects, index_width = (config.integer("index_topk"), config.integer("index_head_dim")) if sparse else (0, 0)
        self.cache = LatentCache(context, self.shape, selects, index_width)

    def forward(self, x: Tensor, angles: Tensor, step: Step) -> Tensor:
        context, (heads, rank, nope, rope, value) = self.context, self.shape
        first = self.q_a_proj if self.query_rank else self.q_proj
        projected = project(
            context, "qkv", x, first, self.kv_a_proj_with_mqa, *[self.indexer.wk] if self.indexer else []
        )
        queries = low_rank = projected[:, : first.outputs]
        rows = projected[:, None, first.outputs :]
        if self.query_rank:
            self.q_a_layernorm.in_place(low_rank)
            queries = project(context, "queries", low_rank, self.q_b_proj)
        queries = queries.unflatten(1, (heads, nope + rope))
        self.kv_a_layernorm.in_place(rows[..., :rank])
        context.kernels.rope(queries[..., nope:], angles, self.interleaved)
        context.kernels.rope(rows[..., rank:], angles, self.interleaved)
        if self.indexer:
            self.indexer.finish_keys(rows[..., rank + rope :], angles)

        plan, selects = self.cache.write(step, rows), self.cache.selects
        latents, index_keys = self.cache.tensors[0].tensor_split([rank + rope], dim=-1)
        selected = context.buffer("selected", len(x), selects, dtype=torch.int32) if selects else None
        if self.indexer:
            self.indexer(selected, x, low_rank, angles, Cached(index_keys, plan))
        out = context.buffer("attended", len(x), heads, value)
        context.kernels.latent_attention(out, queries, latents, self.kv_b_proj.matrix, plan, self.scale, selected)
        return context.sum_over_tp(project(context, "update", out.flatten(1), self.o_proj))
