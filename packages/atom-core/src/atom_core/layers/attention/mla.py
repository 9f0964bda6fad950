"""Multi-head latent attention, and the indexer that makes it sparse."""

from collections.abc import Hashable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.arguments import Cached, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.layers.attention.cache import CachingAttention, PagedCache
from atom_core.layers.attention.rope import CosSin, latent_softmax_gain
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, channels, project, shard_together
from atom_core.layers.lora import replacements, take_result
from atom_core.layers.norm import LayerNorm, RMSNorm
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step

# DeepSeek's own code and transformers use this for the two inner norms, whatever rms_norm_eps says.
_INNER_EPSILON = 1e-6


class LatentCache(PagedCache):
    """A row is the latent, the rotated key that all heads share, and any indexer's key: one cache, for the host."""

    def __init__(self, context: Context, shape: LatentShape, index_topk: int, index_head_dim: int) -> None:
        width = shape.kv_lora_rank + shape.qk_rope_head_dim + index_head_dim
        dtype = context.dtype if index_topk else context.cache_dtype
        spec = CacheSpec("latent", num_kv_heads=1, widths=(width,), dtype=dtype)
        super().__init__(context, shape.num_heads, spec)
        self.shape = shape
        self.index_topk = index_topk

    @property
    def plan_kind(self) -> Hashable:
        return self.shape

    def new_plan(self, page_size: int) -> CachePlan:
        return self.context.kernels.latent_plan(self.shape, page_size, self.index_topk)

    def rope_and_write_latents(
        self, step: Step, queries: Tensor, rows: Tensor, norm: RMSNorm, cos_sin: Tensor | None, interleaved: bool
    ) -> CachePlan:
        """As `rope_and_write`. `queries` are the rotary channels alone."""
        kernels = self.context.kernels
        if not self.stores_as_given or cos_sin is None or self.index_topk:
            kernels.norm_and_rope_latents(queries, rows, norm.weight, norm.epsilon, cos_sin, interleaved)
            return self.write(step, rows)
        plan = self.bound_plan(step)
        (cache,) = self.tensors
        kernels.rope_and_cache_latents(queries, rows, norm.weight, norm.epsilon, cos_sin, interleaved, cache, plan)
        return plan


class Indexer(nn.Module):
    """DeepSeek-V3.2's lightning indexer: chooses the rows that each token attends to. Its keys are not made FP8."""

    def __init__(self, config: Config, context: Context, interleaved: bool) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer("index_n_heads")
        self.context = context
        self.head_dim = config.integer("index_head_dim")
        self.interleaved = interleaved
        self.wq_b = Linear(config.integer("q_lora_rank"), num_heads * self.head_dim)
        self.wk = Linear(hidden_size, self.head_dim)
        self.k_norm = LayerNorm(context, self.head_dim, _INNER_EPSILON)
        self.weights_proj = Linear(hidden_size, num_heads, min_bits=16)

    def finish_keys(self, keys: Tensor, cos_sin: Tensor) -> None:
        """Normalizes and rotates, in place, what `wk` has projected."""
        self.k_norm(keys, keys)
        self.context.kernels.rope(keys, cos_sin, self.interleaved)

    def forward(self, topk_indices: Tensor, x: Tensor, q_latent: Tensor, cos_sin: Tensor, keys: Cached) -> None:
        context = self.context
        queries = project(context, context.buffers.index_queries, q_latent, self.wq_b).unflatten(1, (-1, self.head_dim))
        context.kernels.rope(queries, cos_sin, self.interleaved)
        head_weights = project(context, context.buffers.index_weights, x, self.weights_proj)
        context.kernels.indexer_topk(topk_indices, queries, head_weights, keys)


class LatentAttention(CachingAttention):
    """DeepSeek-V2's MLA, from and to [tokens, hidden_size]. Only the latent is cached, and the op applies `kv_b_proj`.

    A `sparse` layer reads `index_topk` rows for each token: those that its indexer chooses, or if it has none,
    those that the last layer with one chose. If `gated`, a sigmoid of `g_proj` scales each head's output.
    """

    cache: LatentCache

    def __init__(
        self,
        config: Config,
        context: Context,
        sparse: bool = False,
        indexer: Indexer | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        num_heads = config.integer("num_attention_heads")
        local_heads = context.groups.tp.share(num_heads, "attention heads")
        shape = LatentShape(
            num_heads=len(local_heads),
            kv_lora_rank=config.integer("kv_lora_rank"),
            qk_nope_head_dim=config.integer("qk_nope_head_dim"),
            qk_rope_head_dim=config.integer("qk_rope_head_dim"),
            v_head_dim=config.integer("v_head_dim"),
        )
        hidden_size = config.integer("hidden_size")
        bias = config.flag("attention_bias", False)
        qk_head_dim = shape.qk_nope_head_dim + shape.qk_rope_head_dim
        kv_head_dim = shape.qk_nope_head_dim + shape.v_head_dim

        self.context = context
        self.shape = shape
        self.scale = qk_head_dim**-0.5 * latent_softmax_gain(config)
        self.interleaved = config.flag("rope_interleave", True)
        self.q_lora_rank = config.integer("q_lora_rank", 0)

        q_channels = channels(local_heads, qk_head_dim)
        if self.q_lora_rank:
            self.q_a_proj = Linear(hidden_size, self.q_lora_rank, bias)
            self.q_a_layernorm = RMSNorm(context, self.q_lora_rank, _INNER_EPSILON)
            self.q_b_proj = Linear(self.q_lora_rank, num_heads * qk_head_dim, rows=q_channels)
        else:
            self.q_proj = Linear(hidden_size, num_heads * qk_head_dim, rows=q_channels)
        self.kv_a_proj_with_mqa = Linear(hidden_size, shape.kv_lora_rank + shape.qk_rope_head_dim, bias)
        self.kv_a_layernorm = RMSNorm(context, shape.kv_lora_rank, _INNER_EPSILON)
        self.kv_a_layernorm.is_adaptable = False
        self.kv_b_proj = Linear(
            shape.kv_lora_rank, num_heads * kv_head_dim, rows=channels(local_heads, kv_head_dim), keep_rows=True
        )
        v_channels = channels(local_heads, shape.v_head_dim)
        self.o_proj = Linear(num_heads * shape.v_head_dim, hidden_size, bias, columns=v_channels)
        self.g_proj = Linear(hidden_size, num_heads * shape.v_head_dim, rows=v_channels) if gated else None
        self.indexer = indexer
        index_topk = config.integer("index_topk") if sparse else 0
        index_head_dim = config.integer("index_head_dim") if sparse else 0
        self.cache = LatentCache(context, shape, index_topk, index_head_dim)
        first_q_proj = self.q_a_proj if self.q_lora_rank else self.q_proj
        self._inputs = (first_q_proj, self.kv_a_proj_with_mqa, *([indexer.wk] if indexer else []))

    def shard(self, materializer: Materializer) -> None:
        shard_together(self.context, materializer, *self._inputs)

    def forward(self, x: Tensor, cos_sin: Tensor | None, step: Step) -> Tensor:
        """With no `cos_sin`, nothing is rotated."""
        context = self.context
        shape = self.shape
        latent_width = shape.kv_lora_rank + shape.qk_rope_head_dim
        q_proj = self._inputs[0]
        projected = project(context, context.buffers.qkv, x, *self._inputs)
        q_latent = projected[:, : q_proj.local_out_features]
        new_rows = projected[:, None, q_proj.local_out_features :]

        queries = self._queries(q_latent)
        plan = self._rope_and_write(queries[..., shape.qk_nope_head_dim :], new_rows, cos_sin, step)

        (cache,) = self.cache.tensors
        latents, index_keys = cache.tensor_split([latent_width], dim=-1)
        topk_indices = context.buffers.topk_indices(len(x), self.cache.index_topk) if self.cache.index_topk else None
        if self.indexer:
            self.indexer(topk_indices, x, q_latent, cos_sin, Cached(index_keys, plan))
        out = context.buffers.attention_out(len(x), shape.num_heads, shape.v_head_dim)
        scale = self.scale * self.cache.scales[0]
        context.kernels.latent_attention(out, queries, latents, self.kv_b_proj.matrix, plan, scale, topk_indices)
        for lora, merged in replacements(context, self.kv_b_proj):
            result = context.buffers.named("lora_result")(*out.shape)
            context.kernels.latent_attention(result, queries, latents, Matrix(merged.weight), plan, scale, topk_indices)
            take_result(context, out, result, lora)
        self.cache.rescale_output(out)
        if self.g_proj:
            context.kernels.sigmoid_gate(out.flatten(1), project(context, context.buffers.queries, x, self.g_proj))
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.o_proj))

    @property
    def can_narrow(self) -> bool:
        """An earlier layer's choice of rows has a row for every token."""
        return self.indexer is not None or not self.cache.index_topk

    def write_cache(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> None:
        assert cos_sin is None or isinstance(cos_sin, Tensor)
        new_rows = project(self.context, self.context.buffers.qkv, x, *self._inputs[1:])[:, None]
        no_queries = new_rows[:, :0, : self.shape.qk_rope_head_dim]
        self._rope_and_write(no_queries, new_rows, cos_sin, step)

    def _rope_and_write(self, rotary_queries: Tensor, rows: Tensor, cos_sin: Tensor | None, step: Step) -> CachePlan:
        if self.indexer and cos_sin is not None:
            self.indexer.finish_keys(rows[..., -self.indexer.head_dim :], cos_sin)
        norm = self.kv_a_layernorm
        return self.cache.rope_and_write_latents(step, rotary_queries, rows, norm, cos_sin, self.interleaved)

    def _queries(self, q_latent: Tensor) -> Tensor:
        """[tokens, num_heads, qk_head_dim]. With no `q_lora_rank`, the first projection has already made them."""
        queries = q_latent
        if self.q_lora_rank:
            self.q_a_layernorm.in_place(q_latent)
            queries = project(self.context, self.context.buffers.queries, q_latent, self.q_b_proj)
        by_head: Tensor = queries.unflatten(1, (self.shape.num_heads, -1))
        return by_head
