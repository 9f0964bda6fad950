"""The bridge to vllm-ascend's MoE. It has never run on an NPU.

Omni's own bridge registers the two layers, makes the MC2 group, chooses by chip and agrees the bounds. This completes
its two hooks, so that each of those is still done once.
"""

from collections.abc import Callable
from typing import Any

from vllm import forward_context

_BOUNDS = ("max_tokens_across_dp", "max_tokens_across_pcp")
_FIELDS = ("num_tokens", "in_profile_run", "moe_comm_type", "moe_comm_method", "flash_comm_v1_enabled", *_BOUNDS)


def pre_forward(omnis_own: Callable[..., None], module: Any, args: Any, kwargs: Any) -> None:
    """Wraps omni's hook before each MoE layer."""
    from vllm_ascend.ops.fused_moe.moe_comm_method import get_moe_comm_method

    omnis_own(module, args, kwargs)
    context = forward_context.get_forward_context()
    # Omni looks it up by its type alone, and finds none: Ascend keeps one for each shape of layer.
    context.moe_comm_method = get_moe_comm_method(context.moe_comm_type, module.moe_config)
    # Where Ascend reads them under vLLM's V2 model runner.
    context.additional_kwargs.update({name: getattr(context, name) for name in _FIELDS})


def reset(omnis_own: Callable[[], None]) -> None:
    """Wraps omni's reset of the token bounds."""
    omnis_own()
    if forward_context.is_forward_context_available():
        context = forward_context.get_forward_context()
        # Omni keeps the DP ranks' counts, from which the next bounds would come out the same.
        context.dp_metadata = None
        context.additional_kwargs.update(dict.fromkeys(_BOUNDS))
