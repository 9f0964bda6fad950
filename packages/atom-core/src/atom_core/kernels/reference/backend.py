from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.interface import Kernels, Matrix
from atom_core.kernels.reference.attention import ReferencePlan
from atom_core.runtime.step import CachePlan


class ReferenceKernels(Kernels):
    name = "reference"

    def embed(self, out: Tensor, table: Tensor, ids: Tensor) -> None:
        out.copy_(functional.embedding(ids, table))

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        products = [
            functional.linear(x.float(), matrix.weight.float(), None if matrix.bias is None else matrix.bias.float())
            for matrix in matrices
        ]
        out.copy_(torch.cat(products, dim=-1))

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None) -> None:
        x = x.float()
        if residual is not None:
            x = x + residual
            residual.copy_(x)
        out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight)

    def rope_angles(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
        angles = torch.outer(positions.float(), frequencies.float())
        out.copy_(torch.stack([angles.cos(), angles.sin()], dim=1) * scale)

    def rope(self, x: Tensor, angles: Tensor) -> None:
        cosines, sines = angles.float().split(1, dim=1)
        rotating = x[..., : 2 * angles.shape[-1]]
        real, imaginary = rotating.float().chunk(2, dim=-1)
        rotating.copy_(torch.cat([real * cosines - imaginary * sines, imaginary * cosines + real * sines], dim=-1))

    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor) -> None:
        out.copy_(functional.silu(gate.float()) * up)

    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return ReferencePlan(page_size, window)

    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        assert isinstance(plan, ReferencePlan)
        plan.write(cache, rows)

    def attention(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: CachePlan, scale: float
    ) -> None:
        assert isinstance(plan, ReferencePlan)
        out.zero_()
        for request in plan.requests:
            attended = request.attend(queries[request.tokens], keys[request.rows], values[request.rows], scale)
            out[request.tokens] = attended.to(out.dtype)
