"""Grouped-query self-attention."""

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer
from atom_core.checkpoint.stored_rope import has_interleaved_rows
from atom_core.kernels.arguments import Angles, HeadNorms
from atom_core.layers.attention.cache import CachingAttention, PagedCache
from atom_core.layers.attention.rope import CosSin, RopeNames
from atom_core.layers.context import Context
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


def attend_bidirectionally(
    context: Context,
    step: Step,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None = None,
    distance_bias: Tensor | None = None,
) -> Tensor:
    """`packed_attention` within each request, which must be whole in this step. There is no cache."""
    assert step.sequence_ends is not None
    out = context.buffers.attention_out(*queries.shape)
    sequence_ends = context.buffers.sequence_ends(len(step.sequence_ends))
    context.kernels.packed_attention(out, queries, keys, values, sequence_ends, scale, window, distance_bias)
    return out


class Attention(CachingAttention):
    """GQA (Ainslie et al., 2023) with RoPE over a paged cache, from and to [tokens, hidden_size].

    `qk_norm` is the class of a norm for each head of queries and keys. `rope` tells whether to rotate, or in a model
    with a `RopeSet`, by which of its members. A config with `is_causal` off gets attention in both directions, and no
    cache. A family that differs otherwise overrides `build_inputs`, `build_cache`, `finish_keys_and_values`, `attend`
    or `attend_to_cache`.
    """

    is_sparse = False
    """Whether it may choose its keys from the whole context, so that a draft cannot give it a window."""
    overrides_agree_with_write_cache = False
    """For a subclass with its own `forward` or `attend`: whether those store just what `write_cache` does."""

    def __init__(
        self,
        config: Config,
        context: Context,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: type[RMSNorm] | None = None,
        window: int | None = None,
        scale: float | None = None,
        rope: bool | RopeNames = True,
    ) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        self.context = context
        self.head_dim = head_dim_of(config)
        self.num_heads = config.integer("num_attention_heads")
        self.num_kv_heads = config.integer("num_key_value_heads", self.num_heads)
        if self.num_heads % self.num_kv_heads:
            raise config.invalid("num_key_value_heads", f"must divide the {self.num_heads} attention heads")
        self.local_heads = context.groups.tp.share(self.num_heads, "attention heads")
        self.local_kv_heads = _local_kv_heads(context.groups.tp, self.num_kv_heads)
        self.scale = scale or self.head_dim**-0.5
        self.rope = rope
        self.has_interleaved_rows = has_interleaved_rows(config)
        self.interleaved = self.has_interleaved_rows
        """Whether RoPE turns neighbouring channels."""
        self.soft_cap = 0.0
        self.sinks: Tensor | None = None
        """These two are as the `attention` op takes them."""
        self.two_sided_window: int | None = None
        """Without a cache, as `packed_attention` takes it."""

        self.inputs = self.build_inputs(hidden_size, qkv_bias)
        q_channels = channels(self.local_heads, self.head_dim)
        self.o_proj = Linear(self.num_heads * self.head_dim, hidden_size, output_bias, columns=q_channels)
        self.has_head_norms = qk_norm is not None
        if qk_norm:
            self.q_norm = qk_norm(context, self.head_dim, config.number("rms_norm_eps"))
            self.k_norm = qk_norm(context, self.head_dim, config.number("rms_norm_eps"))
        spec = CacheSpec("kv", len(self.local_kv_heads), (self.head_dim, self.head_dim), context.cache_dtype, window)
        self.cache = self.build_cache(spec) if config.flag("is_causal", True) else None
        if window:
            self.require_causal(config)

    def build_inputs(self, in_features: int, bias: bool) -> tuple[Linear, ...]:
        """Declares the projections whose outputs, side by side, are the queries, the keys and the values."""
        kv_size = self.num_kv_heads * self.head_dim
        kv_channels = channels(self.local_kv_heads, self.head_dim)
        q_channels = channels(self.local_heads, self.head_dim)
        self.q_proj = Linear(in_features, self.num_heads * self.head_dim, bias, rows=q_channels)
        self.k_proj = Linear(in_features, kv_size, bias, rows=kv_channels)
        self.v_proj = Linear(in_features, kv_size, bias, rows=kv_channels)
        return self.q_proj, self.k_proj, self.v_proj

    def build_cache(self, spec: CacheSpec) -> PagedCache:
        return PagedCache(self.context, len(self.local_heads), spec)

    def require_causal(self, config: Config) -> None:
        """Called by a layer that has a window, sinks or a soft cap."""
        if self.cache is None:
            raise config.invalid("is_causal", "ATOM has windows, sinks and soft caps only in causal attention")

    def shard(self, materializer: Materializer) -> None:
        shard_together(self.context, materializer, *self.inputs)

    def forward(self, x: Tensor, cos_sin: CosSin, step: Step) -> Tensor:
        context = self.context
        queries, keys, values = self._project(x, self.inputs)
        out = self.attend(queries, keys, values, self.angles(cos_sin), step)
        return context.sum_over_tp(project(context, context.buffers.update, out.flatten(1), self.o_proj))

    @property
    def can_narrow(self) -> bool:
        has_overrides = type(self).forward is not Attention.forward or type(self).attend is not Attention.attend
        return super().can_narrow and (self.overrides_agree_with_write_cache or not has_overrides)

    def write_cache(self, x: Tensor, cos_sin: CosSin | None, step: Step) -> None:
        assert self.cache
        without_queries = self.inputs[1:] or self.inputs  # a merged projection makes them all the same
        queries, keys, values = self._project(x, without_queries)
        queries = queries[:, :0]
        self.cache.rope_and_write(step, queries, keys, values, self._norms_left(queries, keys), self.angles(cos_sin))

    def finish_keys_and_values(self, keys: Tensor, values: Tensor) -> None:
        """What a family does to them in place, before any norm of each head and RoPE."""

    def angles(self, cos_sin: CosSin | None) -> Angles:
        """This layer's, among those of the step."""
        if not self.rope:
            return Angles(None, None, self.interleaved)
        if isinstance(cos_sin, Tensor):
            return Angles(cos_sin, cos_sin, self.interleaved)
        assert cos_sin
        assert isinstance(self.rope, RopeNames)
        return Angles(cos_sin[self.rope.queries], cos_sin[self.rope.keys] if self.rope.keys else None, self.interleaved)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Angles, step: Step) -> Tensor:
        """All that lies between the projections. Each tensor is [tokens, heads, head_dim], and may be overwritten."""
        norms = self._norms_left(queries, keys)
        if self.cache is None:
            self.context.kernels.norm_and_rope(queries, keys, norms, angles)
            return attend_bidirectionally(self.context, step, queries, keys, values, self.scale, self.two_sided_window)
        plan = self.cache.rope_and_write(step, queries, keys, values, norms, angles)
        return self.attend_to_cache(queries, plan)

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

    def _project(self, x: Tensor, inputs: tuple[Linear, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values. The queries have no heads if `inputs` leave them out."""
        num_kv_heads = len(self.local_kv_heads)
        qkv = project(self.context, self.context.buffers.qkv, x, *inputs).unflatten(1, (-1, self.head_dim))
        queries, keys, values = qkv.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
        self.finish_keys_and_values(keys, values)
        return queries, keys, values

    def _norms_left(self, queries: Tensor, keys: Tensor) -> HeadNorms | None:
        """Those of each head, for the op that follows. Where a LoRA has its own, they are applied here instead."""
        if not self.has_head_norms:
            return None
        if not any(lora.changes(self.q_norm) or lora.changes(self.k_norm) for lora in self.context.loras):
            return HeadNorms(self.q_norm.weight, self.k_norm.weight, self.q_norm.epsilon)
        if queries.numel():
            self.q_norm.in_place(queries)
        self.k_norm.in_place(keys)
        return None


class MergedAttention(Attention):
    """Its three projections are stored as one weight."""

    def build_inputs(self, in_features: int, bias: bool) -> tuple[Linear, ...]:
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        q_channels = channels(self.local_heads, self.head_dim)
        kv_channels = channels(self.local_kv_heads, self.head_dim)
        parts = [q_channels, shifted(kv_channels, q_size), shifted(kv_channels, q_size + kv_size)]
        self.qkv_proj = MergedLinear(in_features, q_size + 2 * kv_size, parts, bias)
        return (self.qkv_proj,)


class WholeNormAttention(Attention):
    """Has one norm over all heads of queries, and one over all heads of keys."""

    overrides_agree_with_write_cache = True

    def __init__(
        self,
        config: Config,
        context: Context,
        *,
        bias: bool = False,
        window: int | None = None,
        rope: bool | RopeNames = True,
    ) -> None:
        super().__init__(config, context, qkv_bias=bias, output_bias=bias, window=window, rope=rope)
        epsilon = config.number("rms_norm_eps")
        self.q_norm = ShardedRMSNorm(context, self.q_proj.out_features, epsilon, self.q_proj.rows)
        self.k_norm = ShardedRMSNorm(context, self.k_proj.out_features, epsilon, self.k_proj.rows)

    def finish_keys_and_values(self, keys: Tensor, values: Tensor) -> None:
        self.k_norm.in_place(keys.flatten(1))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Angles, step: Step) -> Tensor:
        self.q_norm.in_place(queries.flatten(1))
        return super().attend(queries, keys, values, angles, step)
