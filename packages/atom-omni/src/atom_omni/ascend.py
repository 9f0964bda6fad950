"""The bridge to vllm-ascend's MoE. It has never run on an NPU.

Omni's own bridge registers the two layers, makes the MC2 group, chooses by chip and agrees the bounds. This completes
its two hooks, so that each of those is still done once.
"""

from collections.abc import Callable
from typing import Any

from vllm import forward_context

from atom_core.hosting import patching

_BRIDGE = "vllm_omni.platforms.npu.layers.fused_moe"
_BOUNDS = ("max_tokens_across_dp", "max_tokens_across_pcp")
_FIELDS = ("num_tokens", "in_profile_run", "moe_comm_type", "moe_comm_method", *_BOUNDS)


def install() -> None:
    """Importing omni's bridge needs the device's libraries, so that waits for the first MoE layer."""
    from vllm_omni.platforms import current_omni_platform

    platform = type(current_omni_platform)
    patching.wrap(f"{platform.__module__}:{platform.__name__}.prepare_diffusion_op_runtime", _prepare)


def _prepare(omnis_own: Callable[..., None], platform: type, op_name: str, *args: Any, **kwargs: Any) -> None:
    omnis_own(platform, op_name, *args, **kwargs)
    if op_name == "fused_moe":
        patching.wrap(f"{_BRIDGE}:fused_moe_forward_context_pre_hook", _pre_forward)
        patching.wrap(f"{_BRIDGE}:reset_fused_moe_forward_context", _reset)


def _pre_forward(omnis_own: Callable[..., None], module: Any, args: Any, kwargs: Any) -> None:
    from vllm_ascend.ops.fused_moe.moe_comm_method import get_moe_comm_method

    omnis_own(module, args, kwargs)
    context = forward_context.get_forward_context()
    # Omni looks it up by its type alone, and finds none: Ascend keeps one for each shape of layer.
    context.moe_comm_method = get_moe_comm_method(context.moe_comm_type, module.moe_config)
    # Where Ascend reads them under vLLM's V2 model runner.
    context.additional_kwargs.update({name: getattr(context, name) for name in _FIELDS})


def _reset(omnis_own: Callable[[], None]) -> None:
    omnis_own()
    if forward_context.is_forward_context_available():
        context = forward_context.get_forward_context()
        # Omni keeps the DP ranks' counts, from which the next bounds would come out the same.
        context.dp_metadata = None
        context.additional_kwargs.update(dict.fromkeys(_BOUNDS))
