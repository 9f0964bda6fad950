"""What FlashInfer takes. Each rule gets an op's arguments."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atom_core import machine
from atom_core.kernels.arguments import DeltaGates
from atom_core.kernels.matrix import FP8_BLOCK, Matrix
from atom_core.kernels.moe import SILU, Activation, Expert
from atom_core.kernels.triton.plan import TritonPlan

HOPPER = ("sm_90",)
BLACKWELL = ("sm_100", "sm_103")

Rule = Callable[..., bool]


def rules_for(flashinfer: Any, target: str, dtype: torch.dtype, rounds_activations: bool) -> dict[str, Rule]:
    """By op. It leaves out the kernels that FlashInfer would have to download, or take minutes to compile."""
    rules: list[Rule] = []
    if target in HOPPER:
        rules.append(attention)
    elif machine.version_of("flashinfer-cubin"):
        rules += [attention, latent_attention]
    if "output_state_indices" in inspect.signature(flashinfer.gdn_prefill.chunk_gated_delta_rule).parameters:
        rules.append(delta_rule)
    if target in HOPPER and dtype == torch.bfloat16 and rounds_activations:
        rules += [linear, expert_table] if machine.version_of("flashinfer-jit-cache") else [linear]
    return {rule.__name__: rule for rule in rules}


def attention(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: TritonPlan,
    scale: float,
    sinks: Tensor | None,
    soft_cap: float,
) -> bool:
    """The common page sizes and head sizes, with no window, sinks or soft cap."""
    _, page_size, _, head_dim = keys.shape
    same_layout = keys.shape == values.shape and keys.stride() == values.stride() and keys.dtype == queries.dtype
    is_plain = sinks is None and not plan.window and not soft_cap
    return same_layout and is_plain and page_size in (16, 32, 64) and head_dim in (64, 128, 256)


def latent_attention(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    kv_b_proj: Matrix,
    plan: TritonPlan,
    scale: float,
    topk_indices: Tensor | None,
) -> bool:
    """Dense attention at DeepSeek-V3's sizes, in bfloat16."""
    assert plan.latent
    has_kernel = (plan.latent.kv_lora_rank, plan.latent.qk_rope_head_dim) == (512, 64) and plan.page_size in (32, 64)
    return has_kernel and topk_indices is None and cache.is_contiguous() and cache.dtype == torch.bfloat16


def delta_rule(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: DeltaGates,
    recurrent_state: Tensor,
    segments: Tensor,
) -> bool:
    """Heads of 128, and a state whose keys' channels lie side by side."""
    return recurrent_state.shape[2:] == (128, 128) and recurrent_state.stride(2) == 1


def _is_fp8(matrix: Matrix) -> bool:
    has_whole_blocks = matrix.is_block_fp8 and len(matrix.weight) % FP8_BLOCK == 0
    has_float_scales = matrix.scales is not None and matrix.scales.dtype == torch.float32
    return has_whole_blocks and has_float_scales and all(tensor.is_contiguous() for tensor in matrix.tensors)


def linear(out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> bool:
    """One matrix in FP8 blocks."""
    return out.dtype == x.dtype and len(matrices) == 1 and _is_fp8(matrices[0])


def expert_table(experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None) -> bool:
    """SwiGLU in FP8 blocks, with every expert on this rank."""
    all_fp8 = all(_is_fp8(matrix) for expert in experts for matrix in expert)
    return activation == SILU and all_fp8 and expert_map.tolist() == list(range(len(experts)))
