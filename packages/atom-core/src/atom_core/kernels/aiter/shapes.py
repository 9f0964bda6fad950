"""What AITER takes. Each rule gets an op's arguments. Triton runs whatever has no rule, or fails one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atom_core.kernels.aiter.plans import MLA_HEAD_UNIT, PersistentLatentPlan
from atom_core.kernels.aiter.weights import WeightForm, weight_form
from atom_core.kernels.arguments import LatentShape
from atom_core.kernels.matrix import FP8_BLOCK, Matrix
from atom_core.kernels.moe import Activation, Expert, Routing
from atom_core.kernels.triton.plan import TritonPlan

DTYPES = (torch.bfloat16, torch.float16)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None, x_scale: float) -> bool:
    """Rows without heads, of one dtype with the weight."""
    return x.ndim == 2 and x.shape[1] <= 8192 and x.shape[1] % 8 == 0 and weight.dtype == x.dtype and x_scale == 1


def rope(x: Tensor, cos_sin: Tensor, interleaved: bool) -> bool:
    """Pairs in multiples of 8."""
    return cos_sin.shape[-1] % 8 == 0


def linear(out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> bool:
    """Weights in the dtype of the activations, or in FP8 blocks."""

    def takes(matrix: Matrix) -> bool:
        form = weight_form(matrix)
        if form is WeightForm.PLAIN:
            return all(tensor is None or tensor.dtype == x.dtype for tensor in (matrix.weight, matrix.bias))
        return form is WeightForm.BLOCK_FP8

    return out.dtype == x.dtype and all(map(takes, matrices))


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
    _, page_size, num_kv_heads, head_dim = keys.shape
    num_heads = out.shape[1]
    same_layout = keys.shape == values.shape and keys.stride() == values.stride()
    has_kernel = page_size in (16, 32, 64, 128) and head_dim in (64, 128) and num_heads <= 16 * num_kv_heads
    is_plain = sinks is None and not plan.window and not soft_cap
    return same_layout and has_kernel and keys.dtype == queries.dtype and is_plain


def full_attention(out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> bool:
    """Keys and values of one size."""
    head_dim = keys.shape[2]
    return keys.shape == values.shape and head_dim <= 256 and head_dim % 8 == 0


def persistent_mla(shape: LatentShape, index_topk: int, dtype: torch.dtype) -> bool:
    """Whether a plan is for AITER's MLA: dense attention at DeepSeek-V3's sizes, in bfloat16."""
    has_heads = shape.num_heads in range(MLA_HEAD_UNIT, 129, MLA_HEAD_UNIT) or MLA_HEAD_UNIT % shape.num_heads == 0
    has_kernel = shape.kv_lora_rank == 512 and shape.qk_rope_head_dim == 64 and has_heads
    return has_kernel and dtype == torch.bfloat16 and not index_topk


def latent_attention(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    kv_b_proj: Matrix,
    plan: TritonPlan,
    scale: float,
    topk_indices: Tensor | None,
) -> bool:
    """A plan that passed `persistent_mla`, and a cache that can be viewed as pages of one token."""
    return isinstance(plan, PersistentLatentPlan) and cache.is_contiguous() and cache.dtype == queries.dtype


def route(topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> bool:
    """A softmax without a bias, or DeepSeek-V3's sigmoid with one."""
    if routing.preset or routing.num_groups not in (1, 2, 4, 8):
        return False
    if routing.scoring == "softmax":
        return bias is None and routing.best_per_group == 1
    ranks_groups_as_aiter = routing.best_per_group == 2 or routing.num_groups == 1
    return routing.scoring == "sigmoid" and bias is not None and ranks_groups_as_aiter


def expert_table(experts: Sequence[Expert], activation: Activation | None, dtype: torch.dtype) -> bool:
    """Plain SwiGLU experts without biases, all in `dtype` or all in FP8 blocks."""
    matrices = [matrix for expert in experts for matrix in expert]
    all_plain = all(
        weight_form(matrix) is WeightForm.PLAIN and matrix.weight.dtype == dtype and matrix.bias is None
        for matrix in matrices
    )
    all_fp8 = all(weight_form(matrix) is WeightForm.BLOCK_FP8 for matrix in matrices)
    whole_blocks = all(len(matrix.weight) % FP8_BLOCK == 0 for matrix in matrices)
    return bool(experts) and activation == Activation() and whole_blocks and (all_plain or all_fp8)


RULES: dict[str, Callable[..., bool]] = {
    rule.__name__: rule for rule in (rms_norm, rope, linear, attention, full_attention, latent_attention, route)
}
