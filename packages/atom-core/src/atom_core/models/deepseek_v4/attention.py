"""DeepSeek-V4's attention: to a window of recent tokens, and to older ones compressed into one row for each block."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.kernels.arguments import Cached
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, MergedLinear, channels, project
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, Step


class Rotations(NamedTuple):
    """Cosines and sines, each [tokens, 2, pairs]."""

    at_token: Tensor
    inverse: Tensor
    """Undoes `at_token`. Keys are also the values here, so the output comes out rotated."""
    at_block_start: Tensor
    """At the first token of the block that this token would end."""


class CompressedRope(nn.Module):
    """The `Rotations` of a step, for the layers that compress blocks of `ratio` tokens."""

    def __init__(self, rope: Rope, ratio: int) -> None:
        super().__init__()
        rope.require_original_length("with compressed attention")
        self.rope = rope
        self.ratio = ratio
        self._inverse_frequencies = -rope.frequencies
        self._buffer = rope.context.buffers.new(torch.float32)

    def forward(self, positions: Tensor) -> Rotations:
        rope = self.rope
        kernels = rope.context.kernels
        rotations = Rotations(*self._buffer(len(positions), 3, 2, len(rope.frequencies)).unbind(1))
        kernels.rope_angles(rotations.at_token, positions, rope.frequencies, rope.scale)
        kernels.rope_angles(rotations.inverse, positions, self._inverse_frequencies, rope.scale)
        kernels.rope_angles(rotations.at_block_start, positions, rope.frequencies, rope.scale, offset=1 - self.ratio)
        return rotations


def _rotate_last_channels(context: Context, x: Tensor, cos_sin: Tensor) -> None:
    rotary_dim = 2 * cos_sin.shape[-1]
    context.kernels.rope(x[..., -rotary_dim:], cos_sin, interleaved=True)


class Compressor(nn.Module):
    """Pools each block of `ratio` tokens into a row of `head_dim`, by a learned softmax for each channel.

    If it `overlaps`, a row also draws on the block before, through projections of twice the width.
    """

    def __init__(self, config: Config, context: Context, head_dim: int, ratio: int, overlaps: bool) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        self.context = context
        self.head_dim = head_dim
        self.projected_dim = 2 * head_dim if overlaps else head_dim
        self.kv_proj = Linear(hidden_size, self.projected_dim)
        self.gate_proj = Linear(hidden_size, self.projected_dim)
        self.position_bias = declare_weight(ratio, self.projected_dim)
        self.kv_norm = RMSNorm(context, head_dim, config.number("rms_norm_eps"))

    def forward(self, out: Tensor, pending: Tensor, plan: CachePlan, cos_sin: Tensor) -> None:
        """`pending` is the cache of both projections. A token that ends a block gets its row in `out`."""
        values, gates = pending.chunk(2, dim=-1)
        self.context.kernels.compress_tokens(out[:, 0], Cached(values, plan), gates, self.position_bias)
        self.kv_norm.in_place(out)
        _rotate_last_channels(self.context, out, cos_sin)


class CompressedIndexer(nn.Module):
    """Chooses the compressed rows that each token attends to, by keys from a compressor of its own."""

    def __init__(self, config: Config, context: Context, ratio: int) -> None:
        super().__init__()
        num_heads = config.integer("index_n_heads")
        self.context = context
        self.head_dim = config.integer("index_head_dim")
        self.index_topk = config.integer("index_topk")
        self.compressor = Compressor(config, context, self.head_dim, ratio, overlaps=True)
        self.q_b_proj = Linear(config.integer("q_lora_rank"), num_heads * self.head_dim)
        self.weights_proj = Linear(config.integer("hidden_size"), num_heads, min_bits=16)

    def forward(self, x: Tensor, q_latent: Tensor, cos_sin: Tensor, keys: Cached) -> Tensor:
        context = self.context
        queries = project(context, context.buffers.index_queries, q_latent, self.q_b_proj)
        queries = queries.unflatten(1, (-1, self.head_dim))
        _rotate_last_channels(context, queries, cos_sin)
        head_weights = project(context, context.buffers.index_weights, x, self.weights_proj)
        topk_indices = context.buffers.topk_indices(len(x), self.index_topk)
        context.kernels.indexer_topk(topk_indices, queries, head_weights, keys)
        return topk_indices


class CompressedAttention(ShardedModule):
    """Multi-query attention whose keys are also its values, from and to [tokens, hidden_size].

    A `ratio` of 0 leaves only the window. If `indexed`, a token reads only the compressed rows that an indexer chooses.
    What the compressors have yet to pool lies in `recent`, beside the window's keys, so a prefix hit finds it too.
    """

    def __init__(self, config: Config, context: Context, ratio: int, indexed: bool) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer("num_attention_heads")
        head_dim = config.integer("head_dim")
        q_lora_rank = config.integer("q_lora_rank")
        o_groups = config.integer("o_groups")
        o_lora_rank = config.integer("o_lora_rank")
        if num_heads % o_groups:
            raise config.invalid("o_groups", f"must divide the {num_heads} attention heads")
        local_groups = context.groups.tp.share(o_groups, "groups of attention heads")

        self.context = context
        self.local_heads = channels(local_groups, num_heads // o_groups)
        self.head_dim = head_dim
        self.ratio = ratio
        self.window = config.integer("sliding_window")
        self.epsilon = config.number("rms_norm_eps")

        self.q_a_proj = Linear(hidden_size, q_lora_rank)
        self.q_a_norm = RMSNorm(context, q_lora_rank, self.epsilon)
        self.q_b_proj = Linear(q_lora_rank, num_heads * head_dim, rows=channels(self.local_heads, head_dim))
        self.kv_proj = Linear(hidden_size, head_dim)
        self.kv_norm = RMSNorm(context, head_dim, self.epsilon)
        rows_by_group = [range(group * o_lora_rank, (group + 1) * o_lora_rank) for group in local_groups]
        self.o_a_proj = MergedLinear(num_heads * head_dim // o_groups, o_groups * o_lora_rank, rows_by_group)
        self.o_a_proj.is_adaptable = False
        self.o_b_proj = Linear(o_groups * o_lora_rank, hidden_size, columns=channels(local_groups, o_lora_rank))
        self.sinks = declare_weight(num_heads)
        self._q_norm_weight = torch.ones(head_dim, device=context.device)  # that norm has no weight of its own
        self._compressed_rows = context.buffers.named("compressed_rows")
        self._low_rank_out = context.buffers.named("low_rank_out")

        self.compressor = Compressor(config, context, head_dim, ratio, overlaps=indexed) if ratio else None
        self.indexer = CompressedIndexer(config, context, ratio) if indexed else None
        self._compressors = [self.compressor] if self.compressor else []
        if self.indexer:
            self._compressors.append(self.indexer.compressor)

        self._recent_widths = [head_dim, *(2 * compressor.projected_dim for compressor in self._compressors)]
        pending_tokens = 2 * ratio if indexed else ratio
        self.recent = self._new_cache(self._recent_widths, window=max(self.window, pending_tokens))
        self._older_widths = [compressor.head_dim for compressor in self._compressors]
        if ratio:
            self.older = self._new_cache(self._older_widths, tokens_per_row=ratio)

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "sinks", materializer, self.local_heads)

    def forward(self, x: Tensor, rotations_by_ratio: Mapping[int, Rotations], step: Step) -> Tensor:
        context = self.context
        rotations = rotations_by_ratio[self.ratio]
        to_compress = [linear for each in self._compressors for linear in (each.kv_proj, each.gate_proj)]
        projected = project(context, context.buffers.qkv, x, self.q_a_proj, self.kv_proj, *to_compress)
        q_latent = projected[:, : self.q_a_proj.local_out_features]
        new_rows = projected[:, None, self.q_a_proj.local_out_features :]
        new_keys = new_rows[..., : self.head_dim]

        self.q_a_norm.in_place(q_latent)
        queries = project(context, context.buffers.queries, q_latent, self.q_b_proj).unflatten(1, (-1, self.head_dim))
        context.kernels.rms_norm(queries, queries, self._q_norm_weight, self.epsilon)
        self.kv_norm.in_place(new_keys)
        _rotate_last_channels(context, queries, rotations.at_token)
        _rotate_last_channels(context, new_keys, rotations.at_token)
        recent_plan = self.recent.write(step, new_rows)

        (recent_rows,) = self.recent.tensors
        window_keys, *pending = recent_rows.split_with_sizes(self._recent_widths, dim=-1)
        older = None
        topk_indices = None
        if self.ratio:
            older, *index_keys = self._compress(step, pending, recent_plan, rotations.at_block_start)
            if self.indexer:
                topk_indices = self.indexer(x, q_latent, rotations.at_token, *index_keys)

        out = context.buffers.attention_out(*queries.shape)
        recent = Cached(window_keys, recent_plan)
        scale = self.head_dim**-0.5
        context.kernels.shared_key_attention(out, queries, recent, self.window, older, topk_indices, scale, self.sinks)
        _rotate_last_channels(context, out, rotations.inverse)
        low_rank = self._project_groups(out.flatten(1))
        return context.sum_over_tp(project(context, context.buffers.update, low_rank, self.o_b_proj))

    def _new_cache(self, widths: Sequence[int], window: int | None = None, tokens_per_row: int = 1) -> PagedCache:
        spec = CacheSpec("latent", 1, (sum(widths),), self.context.dtype, window=window, tokens_per_row=tokens_per_row)
        return PagedCache(self.context, query_heads=1, spec=spec)

    def _compress(self, step: Step, pending: Sequence[Tensor], plan: CachePlan, cos_sin: Tensor) -> list[Cached]:
        """Stores a row for each block that ends in this step. Returns each compressor's part of that cache."""
        new_rows = self._compressed_rows(len(cos_sin), 1, sum(self._older_widths))
        parts = new_rows.split_with_sizes(self._older_widths, dim=-1)
        for compressor, out, its_pending in zip(self._compressors, parts, pending, strict=True):
            compressor(out, its_pending, plan, cos_sin)
        older_plan = self.older.write(step, new_rows)
        (older_rows,) = self.older.tensors
        return [Cached(part, older_plan) for part in older_rows.split_with_sizes(self._older_widths, dim=-1)]

    def _project_groups(self, attention_out: Tensor) -> Tensor:
        """Each group of heads has a low-rank projection of its own."""
        matrices = self.o_a_proj.matrices
        out = self._low_rank_out(len(attention_out), self.o_a_proj.local_out_features)
        outputs = out.chunk(len(matrices), dim=1)
        inputs = attention_out.chunk(len(matrices), dim=1)
        for group_out, group_in, matrix in zip(outputs, inputs, matrices, strict=True):
            self.context.kernels.linear(group_out, group_in, [matrix])
        return out
