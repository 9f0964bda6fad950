"""The ops on AITER. Each may be called only with arguments that pass its rule in shapes.py."""

from collections.abc import Sequence
from typing import Any, assert_never

import torch
from torch import Tensor
from torch.nn.functional import pad

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_core.kernels.aiter import library, shapes
from atom_core.kernels.aiter.plans import PersistentLatentPlan
from atom_core.kernels.aiter.weights import AiterExperts, Fp8Weight, WeightForm, native_fp8, weight_form
from atom_core.kernels.arguments import LatentShape
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.layout import GpuLayout
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.reference.moe import is_routable
from atom_core.kernels.triton.backend import LibraryKernels, TritonKernels, split_by_matrix
from atom_core.kernels.triton.common import cdiv
from atom_core.kernels.triton.library_plan import LibraryPlan
from atom_core.kernels.triton.plan import TritonPlan
from atom_core.runtime.step import CachePlan

_PARTITION_SIZE = 256
"""AITER's paged decode splits a context into partitions of this many keys."""
_WORKSPACE_BYTES = 512 << 20
"""It needs room for every partition of the longest context, so a large batch goes in several calls."""
_VARLEN_PAGE_UNIT = 128
"""Its FlashAttention takes page sizes that are a multiple of this."""


def _weight_key(matrix: Matrix) -> tuple[int, int]:
    """Tells a matrix from others, and from a view of its first rows."""
    return matrix.weight.data_ptr(), len(matrix.weight)


class _AiterLayout(GpuLayout):
    """Keeps each matrix of FP8 blocks in the device's own kind of FP8."""

    def __init__(self, aiter: Any) -> None:
        super().__init__()
        self._aiter = aiter
        self.fp8_weights: dict[tuple[int, int], Fp8Weight] = {}

    def prepare(self, matrix: Matrix) -> None:
        if weight_form(matrix) is WeightForm.BLOCK_FP8:
            self.fp8_weights[_weight_key(matrix)] = native_fp8(self._aiter, matrix)


class AiterKernels(LibraryKernels):
    """Its plans serve Triton too. With FP8 weights it also rounds their inputs to FP8, as AITER's kernels demand."""

    name = "aiter"
    layout: _AiterLayout

    def __init__(self, triton: TritonKernels, dtype: torch.dtype) -> None:
        super().__init__(triton)
        if dtype not in shapes.DTYPES:
            raise UnavailableError(f"AITER does not take {dtype}")
        self._aiter = library.load(self.launch.target.name)
        self._dtype = dtype
        self.layout = _AiterLayout(self._aiter)
        self._unit_scale = torch.ones(1, device=self.launch.device)

    def describe(self) -> str:
        return f"aiter {machine.version_of('amd-aiter')}"

    def takes(self, op: str, *arguments: Any) -> bool:
        if op == "expert_table":
            experts, _, activation = arguments
            return shapes.expert_table(experts, activation, self._dtype)
        return op in shapes.RULES and shapes.RULES[op](*arguments)

    def rounds_inputs(self, matrices: Sequence[Matrix]) -> bool:
        return any(matrix.encoding is Encoding.FP8 for matrix in matrices)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        aiter = self._aiter
        x = x.contiguous()
        if self.rounds_inputs(matrices):
            quantize = aiter.get_hip_quant(aiter.QuantType.per_1x128)
            x_fp8, x_scales = quantize(x, quant_dtype=aiter.dtypes.fp8, transpose_scale=False)
        for part, matrix in split_by_matrix(out, matrices):
            match form := weight_form(matrix):
                case WeightForm.BLOCK_FP8:
                    fp8 = self.layout.fp8_weights[_weight_key(matrix)]
                    part.copy_(aiter.gemm_a8w8_blockscale(x_fp8, fp8.values, x_scales, fp8.scales, dtype=out.dtype))
                case WeightForm.PLAIN:
                    part.copy_(aiter.tuned_gemm.tgemm.mm(x, matrix.weight, bias=matrix.bias, otype=out.dtype))
                case None:
                    raise ValueError(f"AITER does not take this matrix of {matrix.encoding.name}.")
                case _:
                    assert_never(form)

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

    def rope(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        """`cos_sin` stands for AITER's table, with one row for each token."""
        table = cos_sin.transpose(0, 1).to(x.dtype, memory_format=torch.contiguous_format)
        cos, sin = table[:, :, None, None]
        rotary = x[None, ..., : 2 * cos_sin.shape[-1]]
        table_rows = torch.arange(len(x), device=x.device)[None]
        self._aiter.rope_cached_positions_fwd_inplace(
            rotary, cos, sin, table_rows, rotate_style=int(interleaved), reuse_freqs_front_part=True, nope_first=False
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
        assert isinstance(plan, LibraryPlan)
        plan.note_use()
        attend = self._decode if plan.is_decode else self._prefill
        attend(out, queries.contiguous(), keys, values, plan, scale)
        out.masked_fill_(plan.is_padding, 0)

    def _decode(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: LibraryPlan, scale: float
    ) -> None:
        num_tokens, num_heads, head_dim = out.shape
        partition_bytes = head_dim * out.itemsize + 8  # a partial result, and its maximum and sum in float32
        token_bytes = num_heads * cdiv(plan.max_context, _PARTITION_SIZE) * partition_bytes
        tokens_at_once = max(1, _WORKSPACE_BYTES // token_bytes)
        workspace = self.launch.scratch("partitions", min(num_tokens, tokens_at_once) * token_bytes, dtype=torch.uint8)
        for first in range(0, num_tokens, tokens_at_once):
            tokens = slice(first, min(first + tokens_at_once, num_tokens))
            self._aiter.paged_attention_v1(
                out=out[tokens],
                workspace_buffer=workspace,
                query=queries[tokens],
                key_cache=keys,
                value_cache=values,
                scale=scale,
                block_tables=plan.tokens.page_table[tokens],
                cu_query_lens=plan.tokens.query_starts[: tokens.stop - first + 1],
                context_lens=plan.tokens.context_lens[tokens],
                max_context_len=plan.max_context,
                alibi_slopes=None,
                kv_cache_dtype="auto",
                kv_cache_layout="NHD",
                logits_soft_cap=0.0,
                k_scale=self._unit_scale,
                v_scale=self._unit_scale,
            )

    def _prefill(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: LibraryPlan, scale: float
    ) -> None:
        if plan.page_size % _VARLEN_PAGE_UNIT == 0:
            self._aiter.flash_attn_varlen_func(
                queries,
                keys,
                values,
                cu_seqlens_q=plan.requests.query_starts,
                cu_seqlens_k=plan.requests.key_starts,
                max_seqlen_q=len(out),
                max_seqlen_k=plan.max_context,
                softmax_scale=scale,
                causal=True,
                block_table=plan.requests.page_table,
                out=out,
            )
            return
        self._aiter.ops.triton.attention.unified_attention.unified_attention(
            queries,
            keys,
            values,
            out,
            cu_seqlens_q=plan.requests.query_starts,
            max_seqlen_q=len(out),
            seqused_k=plan.requests.context_lens,
            max_seqlen_k=plan.max_context,
            softmax_scale=scale,
            causal=True,
            window_size=(-1, -1),
            block_table=plan.requests.page_table,
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        zero_and_one = torch.arange(2, dtype=torch.int32, device=out.device)
        attended = self._aiter.flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=zero_and_one * len(queries),
            cu_seqlens_k=zero_and_one * len(keys),
            max_seqlen_q=len(queries),
            max_seqlen_k=len(keys),
            softmax_scale=scale,
        )
        out.copy_(attended)

    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        if not shapes.persistent_mla(shape, index_topk, self._dtype):
            return super().latent_plan(shape, page_size, index_topk)
        return PersistentLatentPlan(self._aiter, self._dtype, self.launch, self.capacity, shape, page_size)

    def _attend_to_latents(
        self, out: Tensor, queries: Tensor, cache: Tensor, plan: TritonPlan, scale: float, topk_indices: Tensor | None
    ) -> None:
        assert isinstance(plan, PersistentLatentPlan)
        if not plan.is_decode:
            super()._attend_to_latents(out, queries, cache, plan, scale, topk_indices)
            return
        num_tokens, num_heads, rank = out.shape
        repeats = plan.padded_heads // num_heads
        attended = out if repeats == 1 else out.new_empty(num_tokens, plan.padded_heads, rank)
        self._aiter.mla.mla_decode_fwd(
            q=queries if repeats == 1 else queries.repeat(1, repeats, 1),
            kv_buffer=cache.view(-1, 1, *cache.shape[2:]),
            o=attended,
            qo_indptr=plan.tokens.query_starts,
            kv_indptr=plan.key_starts[: num_tokens + 1],
            kv_indices=plan.key_slots,
            kv_last_page_lens=plan.last_page_lens[:num_tokens],
            max_seqlen_q=1,
            page_size=1,
            nhead_kv=1,
            sm_scale=scale,
            **plan.metadata,
        )
        if repeats > 1:
            out.copy_(attended[:, :num_heads])
        out.masked_fill_(plan.is_padding, 0)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
    ) -> None:
        # AITER does not say which ids a NaN gives, so it never gets one.
        routable = is_routable(logits, bias)
        logits = logits.float().where(routable, 0)
        options = {
            "num_expert_group": routing.num_groups,
            "topk_group": routing.topk_groups,
            "need_renorm": routing.renormalize,
            "routed_scaling_factor": routing.scale,
        }
        if bias is not None:
            bias = bias.float().nan_to_num(0, 0, 0)  # AITER reads it as if it had the type of the logits
            self._aiter.biased_grouped_topk(logits, bias, topk_weights, topk_ids, **options)
        elif routing.num_groups > 1 or routing.scale != 1:
            self._aiter.grouped_topk(logits, topk_weights, topk_ids, is_softmax=True, **options)
        else:
            token_expert_indices = self.launch.scratch("token expert indices", *topk_ids.shape, dtype=torch.int32)
            self._aiter.topk_softmax(topk_weights, topk_ids, token_expert_indices, logits, routing.renormalize)
        topk_weights.masked_fill_(~routable, torch.nan)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        for expert in experts:
            for matrix in expert:
                self.layout.fp8_weights.pop(_weight_key(matrix), None)  # so that the stacks are the only copy
        return AiterExperts(self._aiter, experts, expert_map)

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
        assert isinstance(experts, AiterExperts)
        if experts.mask is not None:  # it then looks its tuned kernels up by one choice fewer than it gets
            topk_ids = pad(topk_ids, (0, 1), value=len(experts.mask) - 1)
            topk_weights = pad(topk_weights, (0, 1))
        routed = self._aiter.fused_moe.fused_moe(
            x.contiguous(),
            experts.gate_up,
            experts.down,
            topk_weights.contiguous(),
            topk_ids.contiguous(),
            expert_mask=experts.mask,
            activation=self._aiter.ActivationType.Silu,
            quant_type=experts.quantization,
            w1_scale=experts.gate_up_scales,
            w2_scale=experts.down_scales,
        )
        out.copy_(routed if shared is None else routed + shared)
