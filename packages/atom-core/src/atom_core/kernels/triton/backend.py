"""The ops on Triton. Each method hands its arguments to the module that has its kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import triton
from torch import Tensor

from atom_core.kernels.arguments import (
    Cached,
    Capacity,
    DeltaGates,
    Growth,
    HeadNorms,
    HyperConnectionWeights,
    LatentShape,
)
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.features import ON_GPU
from atom_core.kernels.layout import GpuLayout
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.recorder import Action, Recorder
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.reference.quantize import guess_importance
from atom_core.kernels.triton import (
    attention,
    attention_inputs,
    compressor,
    hyper_connections,
    indexer,
    latent,
    matmul,
    moe,
    recurrent,
    rowwise,
)
from atom_core.kernels.triton.inputs import meets_fp8_inputs
from atom_core.kernels.triton.launching import Launcher, target_of
from atom_core.kernels.triton.library_plan import LibraryPlan
from atom_core.kernels.triton.plan import PlannedCache, TritonPlan
from atom_core.kernels.triton.routing import route
from atom_core.kernels.triton.shared_key_attention import shared_key_attention
from atom_core.kernels.triton.state_plan import TritonStatePlan
from atom_core.kernels.tuning import Candidate
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan

_TORCH = ReferenceKernels()
_QUANTIZE_ROWS = 1024
"""At a time, since torch makes several float32 copies of them."""


class TritonKernels(Candidate):
    """Takes every shape and float dtype. What runs once a step or once a load, and plain matmuls, go to torch."""

    name = "triton"
    features = ON_GPU
    layout: GpuLayout = GpuLayout()
    plan_class: ClassVar[type[TritonPlan]] = TritonPlan

    def __init__(self, device: torch.device, capacity: Capacity, launch: Launcher | None = None) -> None:
        self.capacity = capacity
        self.launch = launch or Launcher(device, target_of(device))

    def describe(self) -> str:
        return f"triton {triton.__version__} ({self.launch.target.name})"

    def variants(self) -> Sequence[Candidate]:
        return [_Variant(launch.device, self.capacity, launch) for launch in self.launch.variants()]

    def record_op(self, op: Action, recorder: Recorder) -> None:
        """Only its launches are kept."""
        self.launch.recorder = recorder
        try:
            op()
        finally:
            self.launch.recorder = None

    def rounds_inputs(self, matrices: Sequence[Matrix]) -> bool:
        return any(meets_fp8_inputs(self.launch, matrix) for matrix in matrices)

    def embed(self, out: Tensor, table: Tensor, token_ids: Tensor) -> None:
        _TORCH.embed(out, table, token_ids)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        for part, matrix in split_by_matrix(out, matrices):
            self._matmul(part, x, matrix)

    def _matmul(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        if not _torch_takes(out, x, matrix):
            matmul.linear(self.launch, out, x, matrix)
        elif matrix.bias is None:
            self.launch.in_python(torch.mm, x, matrix.weight.t(), out=out)
        else:
            self.launch.in_python(torch.addmm, matrix.bias, x, matrix.weight.t(), out=out)

    def quantize(
        self, values: Tensor, scales: Tensor, weight: Tensor, encoding: Encoding, importance: Tensor | None = None
    ) -> None:
        if importance is None:
            importance = guess_importance(weight, encoding)
        for first_row in range(0, len(weight), _QUANTIZE_ROWS):
            rows = slice(first_row, first_row + _QUANTIZE_ROWS)
            _TORCH.quantize(values[rows], scales[rows], weight[rows], encoding, importance)

    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        rowwise.norm(self.launch, out, x, weight, bias=None, epsilon=epsilon, residual=residual, x_scale=x_scale)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        rowwise.norm(self.launch, out, x, weight, bias, epsilon)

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
        _TORCH.rope_angles(out, positions, frequencies, scale, axes, offset, growth)

    def rope(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        rowwise.rope(self.launch, x, cos_sin, interleaved)

    def gated_activation(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        rowwise.gated_activation(self.launch, out, gate, up, activation)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        rowwise.sigmoid_gate(self.launch, x, gate)

    def attention_plan(self, num_heads: int, num_kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return self.plan_class(self.launch, self.capacity, num_heads, num_kv_heads, page_size, window)

    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        return self.plan_class(
            self.launch,
            self.capacity,
            shape.num_heads,
            num_kv_heads=1,
            page_size=page_size,
            window=None,
            latent=shape,
            index_topk=index_topk,
        )

    def state_plan(self, max_tokens: int, page_size: int, device: torch.device) -> StatePlan:
        return TritonStatePlan(self.launch, max_tokens, page_size)

    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        plan = _use_plan(self.launch, plan, len(rows))
        rowwise.write_cache(self.launch, cache, rows, plan.slots, plan.page_size)

    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: HeadNorms | None,
        cos_sin: Tensor | None,
        interleaved: bool,
        key_cache: Tensor,
        value_cache: Tensor,
        plan: CachePlan,
    ) -> None:
        plan = _use_plan(self.launch, plan, queries.shape[0])
        attention_inputs.rope_and_cache(
            self.launch, queries, keys, values, norms, cos_sin, interleaved, key_cache, value_cache, plan
        )

    def rope_and_cache_latents(
        self,
        queries: Tensor,
        rows: Tensor,
        weight: Tensor,
        epsilon: float,
        cos_sin: Tensor,
        interleaved: bool,
        cache: Tensor,
        plan: CachePlan,
    ) -> None:
        plan = _use_plan(self.launch, plan, queries.shape[0])
        attention_inputs.rope_and_cache_latents(
            self.launch, queries, rows, weight, epsilon, cos_sin, interleaved, cache, plan
        )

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
        plan = _use_plan(self.launch, plan, len(out))
        attention.paged_attention(self.launch, out, queries, keys, values, plan, scale, sinks, soft_cap=soft_cap)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        attention.full_attention(self.launch, out, queries, keys, values, scale)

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
        """Expanded for the prompts that the plan chose, and absorbed for the rest.

        Absorbed queries move into the space of the latents and attend to them there. Values are made from the result.
        """
        num_tokens, num_heads, _ = out.shape
        plan = _use_plan(self.launch, plan, num_tokens)
        if (topk_indices is not None) != bool(plan.index_topk):
            raise ValueError("topk_indices and a sparse plan go together.")
        assert plan.latent
        dtype = attention.compute_dtype(cache, queries)
        wanted = None
        if plan.max_expanded_rows:
            keys, values = latent.expand(self.launch, cache, kv_b_proj, plan, dtype)
            self._attend_to_expanded(out, queries, keys, values, plan, scale)
            wanted = plan.expansion.is_absorbed
        absorbed = self.launch.scratch("absorbed", num_tokens, num_heads, cache.shape[-1], dtype=dtype)
        attended = self.launch.scratch("attended", num_tokens, num_heads, plan.latent.kv_lora_rank, dtype=dtype)
        matmul.absorb(self.launch, absorbed, queries, kv_b_proj, plan.latent, wanted)
        self._attend_to_latents(attended, absorbed, cache, plan, scale, topk_indices)
        matmul.make_values(self.launch, out, attended, kv_b_proj, wanted)

    def _attend_to_expanded(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: TritonPlan, scale: float
    ) -> None:
        latent.attend(self.launch, out, queries, keys, values, plan, scale)

    def _attend_to_latents(
        self, out: Tensor, queries: Tensor, cache: Tensor, plan: TritonPlan, scale: float, topk_indices: Tensor | None
    ) -> None:
        attention.paged_attention(
            self.launch, out, queries, keys=cache, values=None, plan=plan, scale=scale, topk_indices=topk_indices
        )

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
    ) -> None:
        route(self.launch, topk_ids, topk_weights, logits, bias, routing)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        return moe.TritonExperts(experts, expert_map)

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
        assert isinstance(experts, moe.TritonExperts)
        moe.moe(self.launch, out, x, topk_ids, topk_weights, experts, activation, shared)

    def indexer_topk(self, topk_indices: Tensor, queries: Tensor, head_weights: Tensor, keys: Cached) -> None:
        indexer.indexer_topk(
            self.launch, topk_indices, queries, head_weights, _use_cache(self.launch, keys, len(queries))
        )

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
        shared_key_attention(
            self.launch,
            out,
            queries,
            recent=_use_cache(self.launch, recent, len(out)),
            window=window,
            compressed=_use_cache(self.launch, compressed, len(out)) if compressed else None,
            topk_indices=topk_indices,
            scale=scale,
            sinks=sinks,
        )

    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        compressor.compress_tokens(self.launch, out, _use_cache(self.launch, values, len(out)), gates, bias)

    def causal_conv(self, x: Tensor, filters: Tensor, conv_state: Tensor, segments: Tensor) -> None:
        recurrent.causal_conv(self.launch, x, filters, conv_state, segments)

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
        recurrent.delta_rule(self.launch, out, queries, keys, values, gates, recurrent_state, segments)

    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, residual: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        hyper_connections.hc_pre(self.launch, out, mixing, residual, logits, weights)

    def hc_post(self, residual: Tensor, update: Tensor, mixing: Tensor) -> None:
        hyper_connections.hc_post(self.launch, residual, update, mixing)


class LibraryKernels(TritonKernels):
    """The base of a back end that hands some ops to a library. Triton and the other libraries take its plans too."""

    plan_class = LibraryPlan

    def __init__(self, triton: TritonKernels) -> None:
        super().__init__(triton.launch.device, triton.capacity, triton.launch)

    def variants(self) -> Sequence[Candidate]:
        return ()

    def record_op(self, op: Action, recorder: Recorder) -> None:
        recorder.call(op)


class _Variant(TritonKernels):
    """Has nothing to offer for the delta net, or for a matmul that goes to torch."""

    def takes(self, op: str, *arguments: Any) -> bool:
        if op != "linear":
            return op != "delta_rule"
        out, x, matrices = arguments
        return not all(_torch_takes(out, x, matrix) for matrix in matrices)


def _torch_takes(out: Tensor, x: Tensor, matrix: Matrix) -> bool:
    dtype = x.dtype
    return out.dtype == dtype and matrix.weight.dtype == dtype and (matrix.bias is None or matrix.bias.dtype == dtype)


def split_by_matrix(out: Tensor, matrices: Sequence[Matrix]) -> Iterator[tuple[Tensor, Matrix]]:
    """Each matrix of `linear`, after its columns of `out`."""
    parts = [out] if len(matrices) == 1 else out.split_with_sizes([len(matrix.weight) for matrix in matrices], dim=1)
    return zip(parts, matrices, strict=True)


def _use_plan(launch: Launcher, plan: CachePlan, num_tokens: int) -> TritonPlan:
    """The plan, once it is known to be Triton's and to be for this step."""
    if not isinstance(plan, TritonPlan):
        raise ValueError(f"This {type(plan).__name__} was made by another back end.")
    if plan.num_tokens != num_tokens:
        raise ValueError(f"The plan is for {plan.num_tokens} tokens, but the op got {num_tokens}.")
    launch.in_python(plan.note_use)
    return plan


def _use_cache(launch: Launcher, cached: Cached, num_tokens: int) -> PlannedCache:
    return PlannedCache(cached.rows, _use_plan(launch, cached.plan, num_tokens))
