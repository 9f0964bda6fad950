"""Grouped-query self-attention."""

from typing import Literal

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.kernels.arguments import HeadNorms
from atom_core.layers.attention.cache import ChunkedCache, PagedCache
from atom_core.layers.attention.rope import CosSin, RopeNames
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, MergedLinear, channels, project, shard_together, shifted
from atom_core.layers.norm import RMSNorm, ShardedRMSNorm
from atom_core.parallel.groups import Group
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step


def head_dim_of(config: Config) -> int:
    """As given, or else the hidden size divided among the heads."""
    return config.integer("head_dim", config.integer("hidden_size") // config.integer("num_attention_heads"))


def layer_kind(config: Config, layer: int, *, slides_by_default: bool) -> str:
    """Either "full_attention" or "sliding_attention". Where the config has `layer_types`, they decide."""
    default = "sliding_attention" if slides_by_default else "full_attention"
    return config.per_layer("layer_types", layer, ("full_attention", "sliding_attention"), default)


def layer_window(config: Config, layer: int, *, slides_by_default: bool) -> int | None:
    """The window of one layer, if it is of the sliding kind."""
    kind = layer_kind(config, layer, slides_by_default=slides_by_default)
    if kind == "sliding_attention" and config.has("sliding_window"):
        return config.integer("sliding_window")
    return None


def _local_kv_heads(tp: Group, num_kv_heads: int) -> range:
    """With fewer KV heads than ranks, neighbours hold the same one."""
    if tp.size % num_kv_heads:
        return tp.share(num_kv_heads, "KV heads")
    first = tp.rank * num_kv_heads // tp.size
    return range(first, first + 1)


def attend_both_ways(
    context: Context, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """Every token sees all of its own request, which must be whole in this step. There is no cache."""
    assert step.sequence_ends is not None
    out = context.buffers.attention_out(*queries.shape)
    sequence_ends = context.buffers.sequence_ends(len(step.sequence_ends))
    context.kernels.packed_attention(out, queries, keys, values, sequence_ends, scale)
    return out


class Attention(ShardedModule):
    """Causal GQA (Ainslie et al., 2023) with RoPE over a paged cache, from and to [tokens, hidden_size].

    `qk_norm` normalizes queries and keys head by head, or over all heads at once. `sinks` adds a learned score to
    each head's softmax. If `gated`, `q_proj` follows each head's query with a sigmoid gate for that head's output.
    If `merged`, the three projections are stored as one weight. `soft_cap` bounds the scores, unless it is 0.
    `rope` tells whether to rotate, or in a model with a `RopeSet`, by which of its members.
    It turns neighbouring channels if `interleaved`. A `chunked` window starts at each multiple of its length.
    `in_features` is the input's width, if that is not the hidden size.
    A config with `is_causal` off gets attention in both directions, and no cache.
    """

    def __init__(
        self,
        config: Config,
        context: Context,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: Literal["head", "whole"] | None = None,
        window: int | None = None,
        chunked: bool = False,
        sinks: bool = False,
        scale: float | None = None,
        soft_cap: float = 0.0,
        gated: bool = False,
        merged: bool = False,
        rope: bool | RopeNames = True,
        interleaved: bool = False,
        in_features: int = 0,
        norm: type[RMSNorm] = RMSNorm,
    ) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        in_features = in_features or hidden_size
        num_heads = config.integer("num_attention_heads")
        head_dim = head_dim_of(config)
        num_kv_heads = config.integer("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.invalid("num_key_value_heads", f"must divide the {num_heads} attention heads")

        self.context = context
        self.head_dim = head_dim
        self.local_heads = context.groups.tp.share(num_heads, "attention heads")
        self.local_kv_heads = _local_kv_heads(context.groups.tp, num_kv_heads)
        self.qk_norm = qk_norm
        self.gated = gated
        self.reordered_by_gguf = config.flag("gguf_interleaved_rope", False)
        self.interleaved = interleaved or self.reordered_by_gguf
        self.scale = scale or head_dim**-0.5
        self.soft_cap = soft_cap
        self.rope = rope

        q_channels = channels(self.local_heads, head_dim)
        kv_channels = channels(self.local_kv_heads, head_dim)
        q_proj_dim = 2 * head_dim if gated else head_dim
        q_rows = channels(self.local_heads, q_proj_dim)
        q_size = num_heads * q_proj_dim
        kv_size = num_kv_heads * head_dim
        self._inputs: tuple[Linear, ...]
        if merged:
            parts = [q_rows, shifted(kv_channels, q_size), shifted(kv_channels, q_size + kv_size)]
            self.qkv_proj = MergedLinear(in_features, q_size + 2 * kv_size, parts, qkv_bias)
            self._inputs = (self.qkv_proj,)
        else:
            self.q_proj = Linear(in_features, q_size, qkv_bias, rows=q_rows)
            self.k_proj = Linear(in_features, kv_size, qkv_bias, rows=kv_channels)
            self.v_proj = Linear(in_features, kv_size, qkv_bias, rows=kv_channels)
            self._inputs = (self.q_proj, self.k_proj, self.v_proj)
        self.o_proj = Linear(num_heads * head_dim, hidden_size, output_bias, columns=q_channels)
        if qk_norm == "head":
            self.q_norm = norm(context, head_dim, config.number("rms_norm_eps"))
            self.k_norm = norm(context, head_dim, config.number("rms_norm_eps"))
        elif qk_norm == "whole":
            self.q_norm = ShardedRMSNorm(context, num_heads * head_dim, config.number("rms_norm_eps"), q_channels)
            self.k_norm = ShardedRMSNorm(context, num_kv_heads * head_dim, config.number("rms_norm_eps"), kv_channels)
        self.sinks = declare_weight(num_heads) if sinks else None
        spec = CacheSpec("kv", len(self.local_kv_heads), (head_dim, head_dim), context.cache_dtype, window)
        is_causal = config.flag("is_causal", True)
        if not is_causal and (window or sinks or soft_cap):
            raise config.invalid("is_causal", "ATOM has windows, sinks and soft caps only in causal attention")
        cache_class = ChunkedCache if chunked else PagedCache
        self.cache = cache_class(context, len(self.local_heads), spec) if is_causal else None

    def shard(self, materializer: Materializer) -> None:
        shard_together(self.context, materializer, *self._inputs)
        if self.sinks is not None:
            shard_parameter(self, "sinks", materializer, self.local_heads)

    def forward(self, x: Tensor, cos_sin: CosSin, step: Step) -> Tensor:
        context = self.context
        kernels = context.kernels
        num_kv_heads = len(self.local_kv_heads)
        qkv = project(context, context.buffers.qkv, x, *self._inputs)
        qkv = qkv.unflatten(1, (-1, self.head_dim))
        queries, keys, values = qkv.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
        gates = None
        if self.gated:
            gates = queries[:, 1::2]
            queries = queries[:, ::2]

        self.prepare_values(values)
        for_queries, for_keys = self.angles(cos_sin)
        cache = self.cache
        if kernels.fuses and cache and cache.stores_as_given and self.qk_norm != "whole" and for_keys is for_queries:
            norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, self.q_norm.epsilon) if self.qk_norm else None
            plan = cache.bound_plan(step)
            key_cache, value_cache = cache.tensors
            kernels.rope_and_cache(
                queries, keys, values, norms, for_keys, self.interleaved, key_cache, value_cache, plan
            )
            out = self.attend_to_cache(queries, plan)
        else:
            if self.qk_norm:
                self.q_norm.in_place(queries.flatten(1) if self.qk_norm == "whole" else queries)
                self.k_norm.in_place(keys.flatten(1) if self.qk_norm == "whole" else keys)
            if (
                for_keys is not None and for_keys is for_queries and not self.gated
            ):  # side by side, so one op turns both
                kernels.rope(qkv[:, :-num_kv_heads], for_keys, self.interleaved)
            else:
                self._rotate(queries, for_queries)
                self._rotate(keys, for_keys)
            out = self._attend(queries, keys, values, step)

        if gates is not None:
            kernels.sigmoid_gate(out, gates)
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.o_proj))

    def prepare_values(self, values: Tensor) -> None:
        """For a subclass that changes them, in place, before they are cached."""

    def attend_to_cache(self, queries: Tensor, plan: CachePlan) -> Tensor:
        """[tokens, heads, head_dim], once the step's keys and values are written."""
        assert self.cache
        key_cache, value_cache = self.cache.tensors
        out = self.context.buffers.attention_out(*queries.shape)
        scale = self.scale * self.cache.scales[0]
        keys = key_cache[..., : self.head_dim]
        self.context.kernels.attention(out, queries, keys, value_cache, plan, scale, self.sinks, self.soft_cap)
        self.cache.rescale_output(out)
        return out

    def angles(self, cos_sin: CosSin) -> tuple[Tensor | None, Tensor | None]:
        """Those of the queries, and those of the keys."""
        if not self.rope:
            return None, None
        if isinstance(cos_sin, Tensor):
            return cos_sin, cos_sin
        assert isinstance(self.rope, RopeNames)
        return cos_sin[self.rope.queries], cos_sin[self.rope.keys] if self.rope.keys else None

    def _rotate(self, heads: Tensor, angles: Tensor | None) -> None:
        if angles is not None:
            self.context.kernels.rope(heads, angles, self.interleaved)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
        if self.cache is None:
            return attend_both_ways(self.context, step, queries, keys, values, self.scale)
        return self.attend_to_cache(queries, self.cache.write(step, keys, values))
