"""Multi-head latent attention."""

from collections.abc import Hashable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.interface import LatentShape
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, channels, project
from atom_core.layers.norm import RMSNorm
from atom_core.layers.paged import PagedCache
from atom_core.layers.rope import latent_softmax_gain
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step

# DeepSeek's own code and transformers use this for the two inner norms, whatever rms_norm_eps says.
_INNER_EPSILON = 1e-6


class LatentCache(PagedCache):
    def __init__(self, context: Context, shape: LatentShape) -> None:
        super().__init__(context, shape.heads, CacheSpec("latent", 1, (shape.rank + shape.rope,), context.dtype))
        self.shape = shape

    @property
    def plan_kind(self) -> Hashable:
        return self.shape

    def new_plan(self, page_size: int) -> CachePlan:
        return self.context.kernels.latent_plan(self.shape, page_size)


class LatentAttention(nn.Module):
    def __init__(self, config: Config, context: Context) -> None:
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
        self.cache = LatentCache(context, self.shape)

    def forward(self, x: Tensor, angles: Tensor, step: Step) -> Tensor:
        context, (heads, rank, nope, rope, value) = self.context, self.shape
        first = self.q_a_proj if self.query_rank else self.q_proj
        projected = project(context, "qkv", x, first, self.kv_a_proj_with_mqa)
        queries, latents = projected[:, : first.outputs], projected[:, None, first.outputs :]
        if self.query_rank:
            self.q_a_layernorm.in_place(queries)
            queries = project(context, "queries", queries, self.q_b_proj)
        queries = queries.unflatten(1, (heads, nope + rope))
        self.kv_a_layernorm.in_place(latents[..., :rank])
        context.kernels.rope(queries[..., nope:], angles, self.interleaved)
        context.kernels.rope(latents[..., rank:], angles, self.interleaved)

        plan = self.cache.write(step, latents)
        out = context.buffer("attended", len(x), heads, value)
        context.kernels.latent_attention(out, queries, self.cache.tensors[0], self.kv_b_proj.matrix, plan, self.scale)
        return context.sum_over_tp(project(context, "update", out.flatten(1), self.o_proj))
