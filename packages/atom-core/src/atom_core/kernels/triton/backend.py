import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from atom_core.kernels.interface import Cached, Capacity, DeltaGates, HyperConnectionWeights, Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.triton import attention, matmul, moe, recurrent, rowwise, sparse
from atom_core.kernels.triton import streams as hyper
from atom_core.kernels.triton.launching import Launcher, target_of
from atom_core.kernels.triton.plan import TritonPlan
from atom_core.kernels.triton.routing import route
from atom_core.runtime.step import CachePlan

_TORCH = ReferenceKernels()


class TritonKernels(Kernels):
    """Takes every shape and float dtype. What runs once a step or once a load, and plain products, go to torch."""

    name = "triton"

    def __init__(self, device: torch.device, capacity: Capacity, launch: Launcher | None = None) -> None:
        self.capacity = capacity
        self.launch = launch or Launcher(device, target_of(device))

    def describe(self) -> str:
        return f"triton {triton.__version__} ({self.launch.target.name})"

    def embed(self, out: Tensor, table: Tensor, ids: Tensor) -> None:
        _TORCH.embed(out, table, ids)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        for part, matrix in zip(out.split_with_sizes([len(one.weight) for one in matrices], 1), matrices, strict=True):
            self._product(part, x, matrix)

    def _product(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        if any(part is not None and part.dtype != x.dtype for part in (out, matrix.weight, matrix.bias)):
            matmul.product(self.launch, out[:, None], x[:, None], matrix)
        elif matrix.bias is None:
            torch.mm(x, matrix.weight.T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.weight.T, out=out)

    def quantize(self, values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
        for part in zip(*(whole.split(1024) for whole in (values, scales, weight)), strict=True):
            _TORCH.quantize(part[0], part[1], part[2], bits)

    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        rowwise.norm(self.launch, out, x, weight, None, epsilon, residual, x_scale)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        rowwise.norm(self.launch, out, x, weight, bias, epsilon)

    def rope_angles(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
        _TORCH.rope_angles(out, positions, frequencies, scale)

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        rowwise.rope(self.launch, x, angles, interleaved)

    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor, limit: float = math.inf) -> None:
        rowwise.gated_silu(self.launch, out, gate, up, limit)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        rowwise.sigmoid_gate(self.launch, x, gate)

    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return TritonPlan(self.launch, self.capacity, query_heads, kv_heads, page_size, window)

    def latent_plan(self, shape: LatentShape, page_size: int, selects: int = 0) -> CachePlan:
        return TritonPlan(self.launch, self.capacity, shape.num_heads, 1, page_size, None, True, selects)

    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        own = _own(plan, rows)
        rowwise.write_cache(self.launch, cache, rows, own.slots, own.page_size)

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
        attention.paged(self.launch, out, queries, keys, values, _own(plan, out), scale, sinks)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        attention.unmasked(self.launch, out, queries, keys, values, scale)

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
        """Always absorbed, so that no workspace grows with the context."""
        tokens, heads, value = out.shape
        width = cache.shape[-1]
        nope = len(up.weight) // heads - value
        rank = width - (queries.shape[-1] - nope)
        absorbed = self.launch.scratch("absorbed", tokens, heads, width, dtype=cache.dtype)
        attended = self.launch.scratch("attended", tokens, heads, rank, dtype=cache.dtype)
        matmul.absorb(self.launch, absorbed[..., :rank], queries[..., :nope], up)
        absorbed[..., rank:] = queries[..., nope:]
        self._attend_to_latents(attended, absorbed, cache, _own(plan, out), scale, selected)
        matmul.product(self.launch, out, attended, up)

    def _attend_to_latents(
        self, out: Tensor, queries: Tensor, cache: Tensor, plan: TritonPlan, scale: float, selected: Tensor | None
    ) -> None:
        attention.paged(self.launch, out, queries, cache, None, plan, scale, selected=selected)

    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        route(self.launch, ids, weights, logits, bias, routing)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        return moe.TritonExperts(experts, expert_map)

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
        assert isinstance(experts, moe.TritonExperts)
        moe.moe(self.launch, out, x, ids, weights, experts, activation, shared)

    def indexer_topk(self, selected: Tensor, queries: Tensor, weights: Tensor, keys: Cached) -> None:
        sparse.indexer_topk(self.launch, selected, queries, weights, keys.rows, _own(keys.plan, queries))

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
        near = (recent.rows, _own(recent.plan, out))
        far = (older.rows, _own(older.plan, out)) if older else None
        attention.shared_keys(self.launch, out, queries, near, window, far, selected, scale, sinks)

    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        sparse.compress_tokens(self.launch, out, values.rows, gates, bias, _own(values.plan, out))

    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, runs: Tensor) -> None:
        recurrent.causal_conv(self.launch, x, taps, history, runs)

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
        recurrent.delta_rule(self.launch, out, queries, keys, values, gates, memory, runs)

    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, streams: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        hyper.read(self.launch, out, mixing, streams, logits, weights)

    def hc_post(self, streams: Tensor, update: Tensor, mixing: Tensor) -> None:
        hyper.update(self.launch, streams, update, mixing)


def _own(plan: CachePlan, tokens: Tensor) -> TritonPlan:
    if not isinstance(plan, TritonPlan):
        raise ValueError(f"This {type(plan).__name__} was made by another back end.")
    if plan.tokens != len(tokens):
        raise ValueError(f"The plan is for {plan.tokens} tokens, but the op got {len(tokens)}.")
    return plan.use()
