import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.interface import Cached, DeltaGates, HyperConnectionWeights, Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.reference import moe, recurrent, sparse
from atom_core.kernels.reference import streams as hyper
from atom_core.kernels.reference.attention import ReferencePlan, attend
from atom_core.kernels.reference.dequantize import product
from atom_core.kernels.reference.quantize import quantize
from atom_core.runtime.step import CachePlan


class ReferenceKernels(Kernels):
    name = "reference"

    def embed(self, out: Tensor, table: Tensor, ids: Tensor) -> None:
        out.copy_(functional.embedding(ids, table))

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        out.copy_(torch.cat([product(x, matrix) for matrix in matrices], dim=-1))

    def quantize(self, values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
        quantize(values, scales, weight, bits)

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

    def rope_angles(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
        angles = torch.outer(positions.float(), frequencies.float())
        out.copy_(torch.stack([angles.cos(), angles.sin()], dim=1) * scale)

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        cosines, sines = angles.float().split(1, dim=1)
        rotating = x[..., : 2 * angles.shape[-1]]
        first, second = (rotating[..., ::2], rotating[..., 1::2]) if interleaved else rotating.chunk(2, dim=-1)
        real = first * cosines - second * sines
        imaginary = second * cosines + first * sines
        first.copy_(real)
        second.copy_(imaginary)

    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor, limit: float = math.inf) -> None:
        out.copy_(functional.silu(gate.float().clamp(max=limit)) * up.float().clamp(-limit, limit))

    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return ReferencePlan(page_size, window)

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
    ) -> None:
        assert isinstance(plan, ReferencePlan)
        out.zero_()
        for request in plan.requests:
            attended = request.attend(queries[request.tokens], keys[request.rows], values[request.rows], scale, sinks)
            out[request.tokens] = attended.to(out.dtype)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=out.device)
        out.copy_(attend(queries, keys, values, visible, scale))

    def latent_plan(self, shape: LatentShape, page_size: int, selects: int = 0) -> CachePlan:
        return ReferencePlan(page_size, None)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        up: Matrix,
        plan: CachePlan,
        scale: float,
        selected: Tensor | None = None,
    ) -> None:
        assert isinstance(plan, ReferencePlan)
        heads, value = out.shape[1:]
        nope = len(up.weight) // heads - value
        rank = cache.shape[-1] - (queries.shape[-1] - nope)
        out.zero_()

        def attend_to(latents: Tensor, tokens: slice, visible: Tensor) -> None:
            expanded = product(latents[:, :rank], up).unflatten(1, (heads, nope + value))
            keys = torch.cat([expanded[..., :nope], latents[:, None, rank:].expand(-1, heads, -1)], dim=-1)
            out[tokens] = attend(queries[tokens], keys, expanded[..., nope:], visible, scale)

        if selected is None:
            for request in plan.requests:
                attend_to(cache[request.rows][:, 0].float(), request.tokens, request.visible)
            return
        for token in range(len(plan.places)):
            latents = plan.read(cache, token, selected[token])
            attend_to(latents, slice(token, token + 1), latents.new_ones(1, len(latents), dtype=torch.bool))
        sparse.spoil_unranked(out, selected)

    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        for out, result in zip((ids, weights), moe.route(logits, bias, routing, ids), strict=True):
            out.copy_(result)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        return moe.ReferenceExperts(experts, expert_map)

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        assert isinstance(experts, moe.ReferenceExperts)
        total = experts.weighted_sum(x, ids, weights, activation)
        out.copy_(total if shared is None else total + shared)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        out.copy_(functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), epsilon))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x.copy_(x * gate.float().sigmoid())

    def indexer_topk(self, selected: Tensor, queries: Tensor, weights: Tensor, keys: Cached) -> None:
        sparse.indexer_topk(selected, queries, weights, keys)

    def shared_key_attention(
        self,
        out: Tensor,
        queries: Tensor,
        recent: Cached,
        window: int,
        older: Cached | None,
        selected: Tensor | None,
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        sparse.shared_key_attention(out, queries, recent, window, older, selected, scale, sinks)

    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        sparse.compress_tokens(out, values, gates, bias)

    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, runs: Tensor) -> None:
        recurrent.causal_conv(x, taps, history, runs)

    def delta_rule(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        memory: Tensor,
        runs: Tensor,
    ) -> None:
        recurrent.delta_rule(out, queries, keys, values, gates, memory, runs)

    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, streams: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        hyper.hc_pre(out, mixing, streams, logits, weights)

    def hc_post(self, streams: Tensor, update: Tensor, mixing: Tensor) -> None:
        hyper.hc_post(streams, update, mixing)
