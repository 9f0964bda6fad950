"""The ops in plain torch. The short ones are here, and the others in a module for each family."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.arguments import (
    Cached,
    DeltaGates,
    Growth,
    HyperConnectionWeights,
    LatentShape,
    LowRank,
)
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.features import ON_CPU
from atom_core.kernels.interface import Arguments, Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Mlp, Routing
from atom_core.kernels.reference import hyper_connections, moe, recurrent, sparse
from atom_core.kernels.reference.attention import ReferencePlan, attend
from atom_core.kernels.reference.dequantize import dequantize, matmul
from atom_core.kernels.reference.low_rank import add_low_rank
from atom_core.kernels.reference.quantize import quantize
from atom_core.runtime.step import CachePlan


class ReferenceKernels(Kernels):
    """Takes any device, dtype and shape, and is slow. Every other back end is tested against it."""

    name = "reference"
    features = ON_CPU

    def custom(self, op: Callable[Arguments, None], *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        op(*args, **kwargs)

    def embed(self, out: Tensor, table: Tensor, token_ids: Tensor) -> None:
        out.copy_(functional.embedding(token_ids, table))

    def embed_quantized(self, out: Tensor, table: Matrix, token_ids: Tensor, first_id: int, vocab_size: int) -> None:
        self.embed_shard(out, dequantize(table), token_ids, first_id, vocab_size)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        out.copy_(torch.cat([matmul(x, matrix) for matrix in matrices], dim=-1))

    def add_low_rank(self, out: Tensor, x: Tensor, token_loras: Tensor, updates: Sequence[LowRank]) -> None:
        add_low_rank(out, x, token_loras, updates)

    def replace_rows(
        self,
        out: Tensor,
        source: Tensor,
        token_loras: Tensor,
        lora: int,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        rows = torch.arange(len(out)) if rows is None else rows
        (tokens,) = torch.where((token_loras == lora) & (rows >= 0))
        out[tokens[:, None], torch.arange(out.shape[1]) if columns is None else columns] = source[rows[tokens]]

    def gated_mlp_with_loras(
        self, out: Tensor, x: Tensor, mlp: Mlp, token_loras: Tensor, updates: Sequence[LowRank]
    ) -> None:
        out.copy_(moe.run_mlp(x, mlp.matrices, mlp.activation, token_loras, updates))

    def moe_with_loras(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | Mlp | None,
        token_loras: Tensor,
        updates: Sequence[LowRank],
        shared_updates: Sequence[LowRank] = (),
    ) -> None:
        assert isinstance(experts, moe.ReferenceExperts)
        if isinstance(shared, Mlp):
            shared = moe.run_mlp(x, shared.matrices, shared.activation, token_loras, shared_updates)
        total = experts.weighted_sum(x, topk_ids, topk_weights, activation, token_loras, updates)
        out.copy_(total if shared is None else total + shared)

    def quantize(
        self, values: Tensor, scales: Tensor, weight: Tensor, encoding: Encoding, importance: Tensor | None = None
    ) -> None:
        quantize(values, scales, weight, encoding, importance)

    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        x = x.float()
        if residual is not None:
            x = x * x_scale + residual
            residual.copy_(x)
        out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight)

    def rope_angles(
        self,
        out: Tensor,
        positions: Tensor,
        frequencies: Tensor,
        scale: float,
        axes: Tensor | None = None,
        offset: int = 0,
        growth: Growth | None = None,
    ) -> None:
        by_pair = positions[:, None] if axes is None else positions[:, axes]
        if offset:
            by_pair = by_pair + offset
        angles = by_pair.float() * frequencies.float()
        cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1) * scale
        if growth:
            cos_sin *= 1 + growth.rate * (by_pair[:, None] // growth.period).float().log1p()
        out.copy_(cos_sin)

    def rope(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        cos, sin = cos_sin.float().split(1, dim=1)
        rotary = x[..., : 2 * cos_sin.shape[-1]]
        x1, x2 = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
        rotated1 = x1 * cos - x2 * sin
        rotated2 = x2 * cos + x1 * sin
        x1.copy_(rotated1)
        x2.copy_(rotated2)

    def gated_activation(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        out.copy_(moe.activate(gate.float(), up.float(), activation))

    def attention_plan(self, num_heads: int, num_kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return ReferencePlan(page_size, window)

    def chunked_plan(self, num_heads: int, num_kv_heads: int, page_size: int, chunk_size: int) -> CachePlan:
        return ReferencePlan(page_size, chunk_size, chunked=True)

    def narrow_plan(self, out: CachePlan, plan: CachePlan, wanted: Tensor) -> None:
        assert isinstance(plan, ReferencePlan)
        out.update(plan.batch_of(wanted))

    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        assert isinstance(plan, ReferencePlan)
        plan.write(cache, rows)

    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: CachePlan,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> None:
        assert isinstance(plan, ReferencePlan)
        out.zero_()
        for request in plan.requests:
            own_queries = queries[request.tokens]
            own_keys = request.read(keys)
            attended = attend(own_queries, own_keys, request.read(values), request.visible, scale, sinks, soft_cap)
            out[request.tokens] = attended.to(out.dtype)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=out.device)
        out.copy_(attend(queries, keys, values, visible, scale))

    def packed_attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sequence_ends: Tensor,
        scale: float,
        window: int | None = None,
        distance_bias: Tensor | None = None,
    ) -> None:
        out.zero_()
        for start, end in pairwise([0, *sequence_ends.tolist()]):
            if start == end:
                continue
            positions = torch.arange(end - start, device=out.device)
            distances = positions - positions[:, None]
            visible = distances.abs() < (window or len(positions))
            bias = None
            if distance_bias is not None:
                reach = distance_bias.shape[1] // 2
                bias = distance_bias[:, distances.clamp(-reach, reach) + reach]
            out[start:end] = attend(queries[start:end], keys[start:end], values[start:end], visible, scale, bias=bias)

    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        return ReferencePlan(page_size, None)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        kv_b_proj: Matrix,
        plan: CachePlan,
        scale: float,
        topk_indices: Tensor | None = None,
    ) -> None:
        assert isinstance(plan, ReferencePlan)
        _, num_heads, v_head_dim = out.shape
        nope_dim = len(kv_b_proj.weight) // num_heads - v_head_dim
        rope_dim = queries.shape[-1] - nope_dim
        kv_lora_rank = cache.shape[-1] - rope_dim
        out.zero_()

        def attend_to(rows: Tensor, tokens: slice, visible: Tensor) -> None:
            """Nothing is absorbed: each row of the cache becomes a key and a value for each head."""
            expanded = matmul(rows[:, :kv_lora_rank], kv_b_proj).unflatten(1, (num_heads, nope_dim + v_head_dim))
            key_rope = rows[:, None, kv_lora_rank:].expand(-1, num_heads, -1)
            keys = torch.cat([expanded[..., :nope_dim], key_rope], dim=-1)
            values = expanded[..., nope_dim:]
            out[tokens] = attend(queries[tokens], keys, values, visible, scale)

        if topk_indices is None:
            for request in plan.requests:
                attend_to(request.read(cache)[:, 0].float(), request.tokens, request.visible)
            return
        for token in range(len(plan.tokens)):
            rows = plan.read(cache, token, topk_indices[token])
            attend_to(rows, slice(token, token + 1), visible=rows.new_ones(1, len(rows), dtype=torch.bool))
        sparse.fill_unranked_with_nan(out, topk_indices)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
    ) -> None:
        moe.route(topk_ids, topk_weights, logits, bias, routing)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        return moe.ReferenceExperts(experts, expert_map)

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        assert isinstance(experts, moe.ReferenceExperts)
        total = experts.weighted_sum(x, topk_ids, topk_weights, activation)
        out.copy_(total if shared is None else total + shared)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        out.copy_(functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), epsilon))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x.copy_(x * gate.float().sigmoid())

    def indexer_topk(self, topk_indices: Tensor, queries: Tensor, head_weights: Tensor, keys: Cached) -> None:
        sparse.indexer_topk(topk_indices, queries, head_weights, keys)

    def shared_key_attention(
        self,
        out: Tensor,
        queries: Tensor,
        recent: Cached,
        window: int,
        compressed: Cached | None,
        topk_indices: Tensor | None,
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        sparse.shared_key_attention(out, queries, recent, window, compressed, topk_indices, scale, sinks)

    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        sparse.compress_tokens(out, values, gates, bias)

    def causal_conv(self, x: Tensor, filters: Tensor, conv_state: Tensor, segments: Tensor) -> None:
        recurrent.causal_conv(x, filters, conv_state, segments)

    def delta_rule(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        recurrent_state: Tensor,
        segments: Tensor,
    ) -> None:
        recurrent.delta_rule(out, queries, keys, values, gates, recurrent_state, segments)

    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, residual: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        hyper_connections.hc_pre(out, mixing, residual, logits, weights)

    def hc_post(self, residual: Tensor, update: Tensor, mixing: Tensor) -> None:
        hyper_connections.hc_post(residual, update, mixing)
