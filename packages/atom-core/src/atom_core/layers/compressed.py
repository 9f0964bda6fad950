"""Attention to a window of recent tokens, and to older ones pooled into rows."""

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.keeping import Keeper, Keeping, keep_parameter
from atom_core.kernels.interface import Cached
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, PartedLinear, channels, project
from atom_core.layers.norm import RMSNorm
from atom_core.layers.paged import PagedCache
from atom_core.layers.rope import Rope
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step


class Angles(nn.Module):
    """For one kind of layer: at each token, to undo those, and at the first token of the run that it ends."""

    def __init__(self, rope: Rope, ratio: int) -> None:
        super().__init__()
        self.rope, self.ratio, self.backwards = rope, ratio, -rope.frequencies

    def forward(self, positions: Tensor) -> Tensor:
        context, forwards = self.rope.context, self.rope.frequencies
        starts = context.buffer("run_starts", len(positions), dtype=torch.int64)
        context.kernels.call(lambda: torch.sub(positions, self.ratio - 1, out=starts))
        angles = context.buffer(f"angles {self.ratio}", len(positions), 3, 2, len(forwards), dtype=torch.float32)
        for i, turn in enumerate([(positions, forwards), (positions, self.backwards), (starts, forwards)]):
            context.kernels.rope_angles(angles[:, i], *turn, self.rope.scale)
        return angles


def _rotate_tail(context: Context, x: Tensor, angles: Tensor) -> None:
    context.kernels.rope(x[..., -2 * angles.shape[-1] :], angles, interleaved=True)


class Compressor(nn.Module):
    def __init__(self, config: Config, context: Context, width: int, ratio: int, overlaps: bool) -> None:
        super().__init__()
        self.context, self.width = context, width
        self.kv_proj, self.gate_proj = (Linear(config.integer("hidden_size"), width * (1 + overlaps)) for _ in range(2))
        self.position_bias = declare_weight(ratio, width * (1 + overlaps))
        self.kv_norm = RMSNorm(context, width, config.number("rms_norm_eps"))

    def forward(self, out: Tensor, recent: Tensor, plan: CachePlan, angles: Tensor) -> None:
        values, gates = recent.chunk(2, dim=-1)
        self.context.kernels.pool_runs(out[:, 0], Cached(values, plan), gates, self.position_bias)
        self.kv_norm.in_place(out)
        _rotate_tail(self.context, out, angles)


class CompressedIndexer(nn.Module):
    def __init__(self, config: Config, context: Context, ratio: int) -> None:
        super().__init__()
        heads, width, self.selects = map(config.integer, ("index_n_heads", "index_head_dim", "index_topk"))
        self.context = context
        self.compressor = Compressor(config, context, width, ratio, overlaps=True)
        self.q_b_proj = Linear(config.integer("q_lora_rank"), heads * width)
        self.weights_proj = Linear(config.integer("hidden_size"), heads, least_bits=16)

    def forward(self, x: Tensor, low_rank: Tensor, angles: Tensor, keys: Cached) -> Tensor:
        context = self.context
        queries = project(context, "index_queries", low_rank, self.q_b_proj).unflatten(1, (-1, self.compressor.width))
        _rotate_tail(context, queries, angles)
        selected = context.buffer("selected", len(x), self.selects, dtype=torch.int32)
        weights = project(context, "index_weights", x, self.weights_proj, dtype=torch.float32)
        context.kernels.select_rows(selected, queries, weights, keys)
        return selected


class CompressedAttention(Keeping):
    """What the compressors have yet to pool lies beside the window's keys, so a prefix hit finds it too."""

    def __init__(self, config: Config, context: Context, ratio: int, indexed: bool) -> None:
        """A `ratio` of 0 leaves only the window."""
        super().__init__()
        keys = ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank")
        hidden, heads, width, query_rank, groups, output_rank = map(config.integer, keys)
        if heads % groups:
            raise config.invalid("o_groups", f"must divide the {heads} attention heads")
        own_groups = context.groups.tp.share(groups, "groups of attention heads")
        self.context, self.own, self.width, self.ratio = context, channels(own_groups, heads // groups), width, ratio
        self.window, self.epsilon = config.integer("sliding_window"), config.number("rms_norm_eps")
        self.q_a_proj, self.q_a_norm = Linear(hidden, query_rank), RMSNorm(context, query_rank, self.epsilon)
        self.q_b_proj = Linear(query_rank, heads * width, rows=channels(self.own, width))
        self.kv_proj, self.kv_norm = Linear(hidden, width), RMSNorm(context, width, self.epsilon)
        each = [channels(range(group, group + 1), output_rank) for group in own_groups]
        self.o_a_proj = PartedLinear(heads * width // groups, groups * output_rank, each)
        self.o_b_proj = Linear(groups * output_rank, hidden, columns=channels(own_groups, output_rank))
        self.sinks, self.ones = declare_weight(heads), torch.ones(width, device=context.device)

        self.compressor = Compressor(config, context, width, ratio, overlaps=indexed) if ratio else None
        self.indexer = CompressedIndexer(config, context, ratio) if indexed else None
        self.pooling = [one for one in (self.compressor, self.indexer and self.indexer.compressor) if one]
        self.recent_widths = [width, *(2 * one.kv_proj.outputs for one in self.pooling)]
        kept = max(self.window, ratio * (1 + indexed))
        self.recent = PagedCache(context, 1, CacheSpec("latent", 1, (sum(self.recent_widths),), context.dtype, kept))
        if ratio:
            older = (sum(one.width for one in self.pooling),)
            self.older = PagedCache(context, 1, CacheSpec("latent", 1, older, context.dtype, tokens_per_row=ratio))

    def keep(self, keeper: Keeper) -> None:
        keep_parameter(self, "sinks", keeper, self.own)

    def forward(self, x: Tensor, angles: dict[int, Tensor], step: Step) -> Tensor:
        context, (here, back, at_start) = self.context, angles[self.ratio].unbind(1)
        unpooled = (linear for one in self.pooling for linear in (one.kv_proj, one.gate_proj))
        projected = project(context, "qkv", x, self.q_a_proj, self.kv_proj, *unpooled)
        low_rank, rows = projected[:, : self.q_a_proj.outputs], projected[:, None, self.q_a_proj.outputs :]
        self.q_a_norm.in_place(low_rank)
        queries = project(context, "queries", low_rank, self.q_b_proj).unflatten(1, (len(self.own), self.width))
        context.kernels.rms_norm(queries, queries, self.ones, self.epsilon)
        self.kv_norm.in_place(rows[..., : self.width])
        for rotating in (queries, rows[..., : self.width]):
            _rotate_tail(context, rotating, here)

        plan, older, selected = self.recent.write(step, rows), None, None
        keys, *raw = self.recent.tensors[0].split_with_sizes(self.recent_widths, dim=-1)
        if self.ratio:
            pooled, widths = (
                context.buffer("pooled", len(x), 1, *self.older.spec.widths),
                [one.width for one in self.pooling],
            )
            for compressor, out, recent in zip(self.pooling, pooled.split_with_sizes(widths, -1), raw, strict=True):
                compressor(out, recent, plan, at_start)
            older_plan = self.older.write(step, pooled)
            older, *index = (Cached(part, older_plan) for part in self.older.tensors[0].split_with_sizes(widths, -1))
            selected = self.indexer(x, low_rank, here, *index) if self.indexer else None

        out = context.buffer("attended", *queries.shape)
        context.kernels.shared_key_attention(
            out, queries, Cached(keys, plan), self.window, older, selected, self.width**-0.5, self.sinks
        )
        _rotate_tail(context, out, back)
        return context.sum_over_tp(project(context, "update", self._by_group(out.flatten(1)), self.o_b_proj))

    def _by_group(self, attended: Tensor) -> Tensor:
        out, matrices = self.context.buffer("grouped", len(attended), self.o_a_proj.outputs), self.o_a_proj.matrices
        for part, heads, matrix in zip(
            out.chunk(len(matrices), 1), attended.chunk(len(matrices), 1), matrices, strict=True
        ):
            self.context.kernels.linear(part, heads, [matrix])
        return out
