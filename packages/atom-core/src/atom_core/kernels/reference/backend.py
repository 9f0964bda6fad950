from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.interface import Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.reference import moe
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
        real, imaginary = first * cosines - second * sines, second * cosines + first * sines
        first.copy_(real)
        second.copy_(imaginary)

    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor) -> None:
        out.copy_(functional.silu(gate.float()) * up)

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

    def latent_plan(self, shape: LatentShape, page_size: int) -> CachePlan:
        return ReferencePlan(page_size, None)

    def latent_attention(
        self, out: Tensor, queries: Tensor, cache: Tensor, up: Matrix, plan: CachePlan, scale: float
    ) -> None:
        assert isinstance(plan, ReferencePlan)
        heads, value = out.shape[1:]
        nope = len(up.weight) // heads - value
        rank = cache.shape[-1] - (queries.shape[-1] - nope)
        out.zero_()
        for request in plan.requests:
            latents = cache[request.rows].float()
            expanded = product(latents[:, 0, :rank], up).unflatten(1, (heads, nope + value))
            keys = torch.cat([expanded[..., :nope], latents[..., rank:].expand(-1, heads, -1)], dim=-1)
            out[request.tokens] = request.attend(queries[request.tokens], keys, expanded[..., nope:], scale).to(
                out.dtype
            )

    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        for out, result in zip((ids, weights), moe.route(logits, bias, routing, ids.shape[1]), strict=True):
            out.copy_(result)

    def expert_table(self, experts: Sequence[Expert], expert_map: Tensor) -> ExpertTable:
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
