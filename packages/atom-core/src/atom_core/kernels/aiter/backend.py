from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_core.kernels.aiter import library, shapes
from atom_core.kernels.aiter.plans import PagedPlan, PersistentLatentPlan
from atom_core.kernels.aiter.weights import AiterExperts, is_block_fp8, native_fp8
from atom_core.kernels.interface import LatentShape
from atom_core.kernels.matrix import Encoding, Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.reference.moe import is_routable
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.common import blocks
from atom_core.kernels.triton.plan import TritonPlan
from atom_core.runtime.step import CachePlan

_PARTITION = 256
_VARLEN_PAGE = 128


class AiterKernels(TritonKernels):
    """Its plans serve Triton too. With FP8 weights it also rounds their inputs to FP8, as AITER's kernels demand."""

    name = "aiter"

    def __init__(self, triton: TritonKernels, dtype: torch.dtype) -> None:
        super().__init__(triton.launch.device, triton.capacity, triton.launch)
        if dtype not in shapes.HALVES:
            raise UnavailableError(f"AITER does not take {dtype}")
        self._aiter = library.load(self.launch.target.name)
        self._dtype = dtype
        self._fp8: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._one = torch.ones(1, device=self.launch.device)

    def describe(self) -> str:
        return f"aiter {machine.version_of('amd-aiter')}"

    def takes(self, op: str, *arguments: Any) -> bool:
        if op == "expert_table":
            return shapes.experts(arguments[0], arguments[2], self._dtype)
        return op in shapes.RULES and shapes.RULES[op](*arguments)

    def rounds_inputs(self, matrices: Sequence[Matrix]) -> bool:
        return any(matrix.encoding is Encoding.FP8 for matrix in matrices)

    def prepare(self, matrix: Matrix) -> None:
        if is_block_fp8(matrix):
            self._fp8[matrix.weight.data_ptr(), len(matrix.weight)] = native_fp8(self._aiter, matrix)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        aiter = self._aiter
        x = x.contiguous()
        if self.rounds_inputs(matrices):
            rounded, x_scales = aiter.get_hip_quant(aiter.QuantType.per_1x128)(
                x, quant_dtype=aiter.dtypes.fp8, transpose_scale=False
            )
        for part, matrix in zip(out.split_with_sizes([len(one.weight) for one in matrices], 1), matrices, strict=True):
            if matrix.encoding is Encoding.FP8:
                weight, scales = self._fp8[matrix.weight.data_ptr(), len(matrix.weight)]
                part.copy_(aiter.gemm_a8w8_blockscale(rounded, weight, x_scales, scales, dtype=out.dtype))
            else:
                part.copy_(aiter.tuned_gemm.tgemm.mm(x, matrix.weight, bias=matrix.bias, otype=out.dtype))

    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        if residual is None:
            out.copy_(self._aiter.rmsnorm2d_fwd(x.contiguous(), weight, epsilon))
        else:
            self._aiter.rmsnorm2d_fwd_with_add(out, x.contiguous(), residual, residual, weight, epsilon)

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        """The step's angles stand for AITER's table, with one row for each token."""
        cosines, sines = angles.transpose(0, 1).to(x.dtype, memory_format=torch.contiguous_format)[:, :, None, None]
        rotating = x[None, ..., : 2 * angles.shape[-1]]
        rows = torch.arange(len(x), device=x.device)[None]
        self._aiter.rope_cached_positions_fwd_inplace(rotating, cosines, sines, rows, int(interleaved), True, False)

    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        kind = TritonPlan if window or query_heads == 1 else PagedPlan
        return kind(self.launch, self.capacity, query_heads, kv_heads, page_size, window)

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
        assert isinstance(plan, PagedPlan)
        aiter = self._aiter
        tokens, heads, width = out.shape
        queries = queries.contiguous()
        if plan.use().decoding:
            longest = plan.token_tables.shape[1] * plan.page_size
            size = tokens * heads * blocks(longest, _PARTITION) * (width * out.itemsize + 8)
            workspace = self.launch.scratch("partitions", size, dtype=torch.uint8)
            requests = plan.token_tables[:tokens], plan.counting[: tokens + 1], plan.lengths[:tokens], longest
            options = None, "auto", "NHD", 0.0, self._one, self._one
            aiter.paged_attention_v1(out, workspace, queries, keys, values, scale, *requests, *options)
        else:
            starts = plan.query_starts
            table = plan.request_tables
            longest = plan.request_tables.shape[1] * plan.page_size
            if plan.page_size % _VARLEN_PAGE == 0:
                named = {"softmax_scale": scale, "causal": True, "block_table": table, "out": out}
                aiter.flash_attn_varlen_func(queries, keys, values, starts, plan.key_starts, tokens, longest, **named)
            else:
                mixed = aiter.ops.triton.attention.unified_attention.unified_attention
                sizes = starts, tokens, plan.context_lens, longest
                mixed(queries, keys, values, out, *sizes, scale, True, (-1, -1), table, 0, None, None, None)
        out.masked_fill_(plan.is_padding[:tokens], 0)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        counts = len(queries), len(keys)
        starts = (torch.arange(2, dtype=torch.int32, device=out.device) * count for count in counts)
        out.copy_(self._aiter.flash_attn_varlen_func(queries, keys, values, *starts, *counts, softmax_scale=scale))

    def latent_plan(self, shape: LatentShape, page_size: int, selects: int = 0) -> CachePlan:
        if (
            selects
            or (shape.kv_lora_rank, shape.qk_rope_head_dim, self._dtype) != (512, 64, torch.bfloat16)
            or shape.num_heads not in range(16, 129, 16)
        ):
            return super().latent_plan(shape, page_size, selects)
        return PersistentLatentPlan(
            self._aiter, self._dtype, self.launch, self.capacity, shape.num_heads, 1, page_size, None, True
        )

    def _attend_to_latents(
        self, out: Tensor, queries: Tensor, cache: Tensor, plan: TritonPlan, scale: float, selected: Tensor | None
    ) -> None:
        assert isinstance(plan, PersistentLatentPlan)
        if not plan.decoding:
            super()._attend_to_latents(out, queries, cache, plan, scale, selected)
            return
        tokens = len(out)
        rows = cache.view(-1, 1, *cache.shape[2:])
        requests = plan.counting[: tokens + 1], plan.key_starts[: tokens + 1], plan.key_slots, plan.ones[:tokens]
        self._aiter.mla.mla_decode_fwd(
            queries, rows, out, *requests, 1, page_size=1, nhead_kv=1, sm_scale=scale, **plan.metadata
        )
        out.masked_fill_(plan.is_padding[:tokens], 0)

    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        # AITER does not say which ids a NaN gives, so it never gets one.
        routable = is_routable(logits, bias)
        logits = logits.float().where(routable, 0)
        grouping = routing.num_groups, routing.topk_groups, routing.renormalize
        if bias is not None:
            bias = bias.float().nan_to_num(0, 0, 0)  # AITER reads it as if it had the type of the logits
            self._aiter.biased_grouped_topk(logits, bias, weights, ids, *grouping, routing.scale)
        elif routing.num_groups > 1 or routing.scale != 1:
            self._aiter.grouped_topk(logits, weights, ids, *grouping, True, routing.scale)
        else:
            places = self.launch.scratch("places", *ids.shape, dtype=torch.int32)
            self._aiter.topk_softmax(weights, ids, places, logits, routing.renormalize)
        weights.masked_fill_(~routable, torch.nan)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        for matrix in (matrix for expert in experts for matrix in expert):
            self._fp8.pop((matrix.weight.data_ptr(), len(matrix.weight)), None)
        return AiterExperts(self._aiter, experts, expert_map)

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
        assert isinstance(experts, AiterExperts)
        mixed = self._aiter.fused_moe.fused_moe(
            x.contiguous(),
            experts.gate_up,
            experts.down,
            weights.contiguous(),
            ids.contiguous(),
            expert_mask=experts.mask,
            activation=self._aiter.ActivationType.Silu,
            quant_type=experts.quantization,
            w1_scale=experts.gate_up_scales,
            w2_scale=experts.down_scales,
        )
        out.copy_(mixed if shared is None else mixed + shared)
