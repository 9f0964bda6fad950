"""What AITER takes. Each rule gets an op's arguments. Triton runs whatever has no rule, or fails one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atom_core.kernels.aiter.plans import PersistentLatentPlan
from atom_core.kernels.aiter.weights import BLOCK, is_block_fp8
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, Routing
from atom_core.kernels.triton.plan import TritonPlan

HALVES = (torch.bfloat16, torch.float16)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None, x_scale: float) -> bool:
    return x.ndim == 2 and x.shape[1] <= 8192 and x.shape[1] % 8 == 0 and weight.dtype == x.dtype and x_scale == 1


def rope(x: Tensor, angles: Tensor, interleaved: bool) -> bool:
    return angles.shape[-1] % 8 == 0


def linear(out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> bool:
    def is_plain(matrix: Matrix) -> bool:
        return all(part is None or part.dtype == x.dtype for part in (matrix.weight, matrix.bias))

    return out.dtype == x.dtype and all(is_plain(matrix) or is_block_fp8(matrix) for matrix in matrices)


def attention(
    out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: TritonPlan, scale: float, sinks: Tensor | None
) -> bool:
    alike = keys.shape == values.shape and keys.stride() == values.stride()
    shaped = keys.shape[1] in (16, 32, 64, 128) and keys.shape[3] in (64, 128) and out.shape[1] <= 16 * keys.shape[2]
    return alike and shaped and sinks is None and not plan.window


def full_attention(out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> bool:
    return keys.shape == values.shape and keys.shape[2] <= 256 and keys.shape[2] % 8 == 0


def latent_attention(
    out: Tensor, queries: Tensor, cache: Tensor, up: Matrix, plan: TritonPlan, scale: float, selected: Tensor | None
) -> bool:
    return isinstance(plan, PersistentLatentPlan) and cache.is_contiguous()


def route(ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> bool:
    if routing.preset or routing.num_groups not in (1, 2, 4, 8):
        return False
    if routing.scoring == "softmax":
        return bias is None and routing.best_per_group == 1
    return (
        routing.scoring == "sigmoid" and bias is not None and (routing.best_per_group == 2 or routing.num_groups == 1)
    )


def experts(every: Sequence[Expert], activation: Activation | None, dtype: torch.dtype) -> bool:
    matrices = [matrix for expert in every for matrix in expert]
    plain = all(matrix.weight.dtype == dtype and matrix.bias is None for matrix in matrices)
    whole_blocks = all(len(matrix.weight) % BLOCK == 0 for matrix in matrices)
    return bool(every) and activation == Activation() and whole_blocks and (plain or all(map(is_block_fp8, matrices)))


RULES: dict[str, Callable[..., bool]] = {
    rule.__name__: rule for rule in (rms_norm, rope, linear, attention, full_attention, latent_attention, route)
}
