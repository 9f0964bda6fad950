"""Grouped-query self-attention."""

from typing import Literal

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.keeping import Keeper, Keeping, keep_parameter
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, channels, project
from atom_core.layers.norm import RMSNorm, SplitRMSNorm
from atom_core.layers.paged import PagedCache
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import Step


def head_width(config: Config) -> int:
    return config.integer("head_dim", config.integer("hidden_size") // config.integer("num_attention_heads"))


def layer_window(config: Config, layer: int, *, slides_by_default: bool) -> int | None:
    """The window of one layer. Where the config has `layer_types`, they say which layers slide."""
    kinds = ("full_attention", "sliding_attention")
    slides = config.per_layer("layer_types", layer, kinds, kinds[slides_by_default]) == "sliding_attention"
    return config.integer("sliding_window") if slides and config.has("sliding_window") else None


def own_heads(context: Context, heads: int, kv_heads: int) -> tuple[range, range]:
    """This rank's query heads and KV heads. With fewer KV heads than ranks, neighbours hold the same one."""
    tp = context.groups.tp
    own = tp.share(heads, "attention heads")
    if tp.size % kv_heads:
        return own, tp.share(kv_heads, "KV heads")
    first = tp.rank * kv_heads // tp.size
    return own, range(first, first + 1)


class Attention(Keeping):
    def __init__(
        self,
        config: Config,
        context: Context,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: Literal["head", "whole"] | None = None,
        window: int | None = None,
        sinks: bool = False,
        scale: float | None = None,
        gated: bool = False,
        norm: type[RMSNorm] = RMSNorm,
    ) -> None:
        """`qk_norm` normalizes queries and keys head by head, or over all heads at once.

        If `gated`, each head's query is followed by a gate for its output.
        """
        super().__init__()
        hidden, heads, width = config.integer("hidden_size"), config.integer("num_attention_heads"), head_width(config)
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"must divide the {heads} attention heads")
        self.context = context
        self.own, own_kv = own_heads(context, heads, kv_heads)
        self.head_counts = (len(self.own), len(own_kv), len(own_kv))
        query_rows, kv_rows = channels(self.own, width), channels(own_kv, width)
        self.q_proj = Linear(
            hidden, heads * width * (1 + gated), qkv_bias, rows=channels(self.own, width * (1 + gated))
        )
        self.k_proj = Linear(hidden, kv_heads * width, qkv_bias, rows=kv_rows)
        self.v_proj = Linear(hidden, kv_heads * width, qkv_bias, rows=kv_rows)
        self.o_proj = Linear(heads * width, hidden, output_bias, columns=query_rows)
        self.qk_norm, self.gated = qk_norm, gated
        if qk_norm:
            epsilon = config.number("rms_norm_eps")
            self.q_norm, self.k_norm = (
                SplitRMSNorm(context, count * width, epsilon, rows)
                if qk_norm == "whole"
                else norm(context, width, epsilon)
                for count, rows in ((heads, query_rows), (kv_heads, kv_rows))
            )
        self.sinks = declare_weight(heads) if sinks else None
        self.scale = scale or width**-0.5
        self.cache = PagedCache(
            context, len(self.own), CacheSpec("kv", len(own_kv), (width, width), context.dtype, window)
        )

    def keep(self, keeper: Keeper) -> None:
        if self.sinks is not None:
            keep_parameter(self, "sinks", keeper, self.own)

    def forward(self, x: Tensor, angles: Tensor, step: Step) -> Tensor:
        context = self.context
        projected = project(context, "qkv", x, self.q_proj, self.k_proj, self.v_proj)
        count, kv_count, _ = self.head_counts
        heads = projected.unflatten(1, (count * (1 + self.gated) + 2 * kv_count, -1))
        queries, keys, values = heads.split([count * (1 + self.gated), kv_count, kv_count], dim=1)
        queries, gates = queries[:, :: 1 + self.gated], queries[:, 1::2]
        if self.qk_norm:
            for norm, rows in ((self.q_norm, queries), (self.k_norm, keys)):
                norm.in_place(rows.flatten(1) if self.qk_norm == "whole" else rows)
        for rotating in (queries, keys) if self.gated else [heads[:, : count + kv_count]]:
            context.kernels.rope(rotating, angles)

        plan = self.cache.write(step, keys, values)
        cached_keys, cached_values = self.cache.tensors
        out = context.buffer("attended", *queries.shape)
        context.kernels.attention(out, queries, cached_keys, cached_values, plan, self.scale, self.sinks)
        if self.gated:
            context.kernels.sigmoid_gate(out, gates)
        return context.sum_over_tp(project(context, "update", out.flatten(1), self.o_proj))
