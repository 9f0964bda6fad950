"""The ops on FlashInfer. Only its functions without a `plan` serve, since that reads a step's lengths on the CPU."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_core.kernels.arguments import DeltaGates
from atom_core.kernels.layout import GpuLayout
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.kernels.nvidia.flashinfer_rules import BLACKWELL, HOPPER, rules_for
from atom_core.kernels.triton.backend import LibraryKernels, TritonKernels
from atom_core.kernels.triton.library_plan import LibraryPlan
from atom_core.kernels.triton.plan import FEW_TOKENS, TritonPlan
from atom_core.runtime.cache import FP8
from atom_core.runtime.state import SegmentColumn
from atom_core.runtime.step import CachePlan

_MODULES = ("decode", "prefill", "mla", "gdn_prefill", "gemm", "fused_moe")
_WORKSPACE_BYTES = 256 << 20
# From 32 tokens on its FP8 matmul takes another kernel, which vLLM found to cost accuracy.
_MAX_MATMUL_TOKENS = 31
_LEAST_EXPERT_SCALE = 1e-10


def _load(target: str) -> Any:
    if target not in HOPPER + BLACKWELL:
        raise UnavailableError(f"ATOM uses FlashInfer on {', '.join(HOPPER + BLACKWELL)}, not on {target}")
    if machine.version_of("flashinfer-python") is None:
        raise UnavailableError("flashinfer-python is not installed")
    try:
        for name in _MODULES:
            importlib.import_module(f"flashinfer.{name}")
        return importlib.import_module("flashinfer")
    except Exception as error:  # it probes the device and the compiler, and raises whatever they do
        raise UnavailableError(f"FlashInfer did not import: {error}") from error


def _without_tiny(scales: Tensor) -> Tensor:
    """Dead experts have scales near 1e-23, of which its kernel for Hopper makes NaN. A weight moves by under 5e-8."""
    return scales.masked_fill_(scales.abs() < _LEAST_EXPERT_SCALE, _LEAST_EXPERT_SCALE)


@dataclass(frozen=True)
class _Stacks(ExpertTable):
    """Each is [num_experts, rows, columns]. Up comes before gate."""

    up_gate: Tensor
    down: Tensor
    scales: list[Tensor]


class FlashInferKernels(LibraryKernels):
    """Each op may be called only with arguments that pass its rule in flashinfer_rules.py."""

    name = "flashinfer"

    def __init__(self, triton: TritonKernels, dtype: torch.dtype) -> None:
        super().__init__(triton)
        if dtype.itemsize != 2:
            raise UnavailableError(f"FlashInfer does not take {dtype}")
        self._library = _load(self.launch.target.name)
        self._rules = rules_for(self._library, self.launch.target.name, dtype, self.launch.rounds_activations)
        self.layout = GpuLayout(transposes_state="delta_rule" in self._rules)

    @cached_property
    def _workspace(self) -> Tensor:
        """Not scratch, since its kernels keep counters here that must start at zero."""
        with torch.inference_mode(False):
            return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.launch.device)

    def describe(self) -> str:
        return f"flashinfer {machine.version_of('flashinfer-python')}"

    def takes(self, op: str, *arguments: Any) -> bool:
        return op in self._rules and self._rules[op](*arguments)

    def rounds_inputs(self, matrices: Sequence[Matrix]) -> bool:
        return any(matrix.is_block_fp8 for matrix in matrices)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        if len(x) > _MAX_MATMUL_TOKENS:
            super().linear(out, x, matrices)
            return
        (matrix,) = matrices
        result = self._library.gemm.fp8_blockscale_gemm_sm90(
            input=x.contiguous(),
            weight=matrix.weight.view(FP8),
            weight_scale=matrix.scales,
            out=out if out.is_contiguous() else None,
        )
        if not out.is_contiguous():
            out.copy_(result)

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
        if not plan.is_decode and self.launch.target.name in HOPPER:
            super().attention(out, queries, keys, values, plan, scale)
            return
        plan.note_use()
        sequences = plan.tokens if plan.is_decode else plan.requests
        arguments = {
            "query": queries.contiguous(),
            "kv_cache": (keys, values),
            "kv_layout": "NHD",
            "workspace_buffer": self._workspace,
            "block_tables": sequences.page_table,
            "seq_lens": sequences.context_lens,
            "bmm1_scale": scale,
            "bmm2_scale": 1.0,
            "out": out,
        }
        if plan.is_decode:
            self._library.decode.trtllm_batch_decode_with_kv_cache(**arguments, max_seq_len=plan.max_context)
        else:
            self._library.prefill.trtllm_batch_context_with_kv_cache(
                **arguments,
                max_q_len=plan.num_tokens,
                max_kv_len=plan.max_context,
                batch_size=len(sequences.context_lens),
                cum_seq_lens_q=sequences.query_starts,
                cum_seq_lens_kv=sequences.key_starts,
            )
        out.masked_fill_(plan.is_padding, 0)

    def _attend_to_latents(
        self, out: Tensor, queries: Tensor, cache: Tensor, plan: TritonPlan, scale: float, topk_indices: Tensor | None
    ) -> None:
        assert isinstance(plan, LibraryPlan)
        assert plan.latent
        if not plan.is_decode:
            super()._attend_to_latents(out, queries, cache, plan, scale, topk_indices)
            return
        self._library.mla.trtllm_batch_decode_with_kv_cache_mla(
            query=queries[:, None],
            kv_cache=cache[:, None, :, 0],
            workspace_buffer=self._workspace,
            qk_nope_head_dim=plan.latent.qk_nope_head_dim,
            kv_lora_rank=plan.latent.kv_lora_rank,
            qk_rope_head_dim=plan.latent.qk_rope_head_dim,
            block_tables=plan.tokens.page_table,
            seq_lens=plan.tokens.context_lens,
            max_seq_len=plan.max_context,
            bmm1_scale=scale,
            out=out[:, None],
        )
        out.masked_fill_(plan.is_padding, 0)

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
        """Its segments must lie end to end, as those of a step do."""
        if len(out) <= FEW_TOKENS:
            super().delta_rule(out, queries, keys, values, gates, recurrent_state, segments)
            return
        columns = segments[: len(out)].T.int().contiguous()
        time_steps = softplus(gates.time_steps.flatten(1).float() + gates.dt_bias)
        states = recurrent_state.transpose(2, 3)
        self._library.gdn_prefill.chunk_gated_delta_rule(
            q=queries.contiguous(),
            k=keys.contiguous(),
            v=values.flatten(1, 2).contiguous(),
            g=torch.exp(-gates.a_log.float().exp() * time_steps),
            beta=gates.betas.flatten(1).float().sigmoid(),
            cu_seqlens=pad(columns[SegmentColumn.NUM_TOKENS].cumsum(0), (1, 0)),
            use_qk_l2norm_in_kernel=True,
            output=out,
            initial_state=states,
            state_indices=columns[SegmentColumn.READ_SLOT],
            output_final_state=True,
            output_state=states,
            output_state_indices=columns[SegmentColumn.WRITE_SLOT],
            use_cp=False,
        )

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        up_gates = [matrix for expert in experts for matrix in (expert.up, expert.gate)]
        downs = [expert.down for expert in experts]

        def stack(matrices: list[Matrix], field: str) -> Tensor:
            stacked: Tensor = torch.cat([getattr(one, field) for one in matrices]).unflatten(0, (len(experts), -1))
            return stacked

        return _Stacks(
            up_gate=stack(up_gates, "weight").view(FP8),
            down=stack(downs, "weight").view(FP8),
            scales=[_without_tiny(stack(matrices, "scales")) for matrices in (up_gates, downs)],
        )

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
        assert isinstance(experts, _Stacks)
        self._library.fused_moe.cutlass_fused_moe(
            input=x.contiguous(),
            token_selected_experts=topk_ids.contiguous(),
            token_final_scales=topk_weights.contiguous(),
            fc1_expert_weights=experts.up_gate,
            fc2_expert_weights=experts.down,
            output_dtype=out.dtype,
            quant_scales=experts.scales,
            use_deepseek_fp8_block_scale=True,
            output=out,
        )
        if shared is not None:
            out.add_(shared)
