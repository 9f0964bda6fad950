"""Chooses between omni's own pipeline and diffusers', and finds the parts of either."""

from collections.abc import Callable
from typing import Any

import diffusers
from torch import nn
from vllm_omni.diffusion.data import uses_diffusers_adapter
from vllm_omni.diffusion.offloader.config import OffloadStrategy, resolve_offload
from vllm_omni.diffusion.offloader.module_collector import ModuleDiscovery
from vllm_omni.diffusion.registry import DiffusionModelRegistry
from vllm_omni.diffusion.utils.hf_utils import get_diffusion_model_index

from atom_omni.log import logger

_DIFFUSERS_DENOISERS = ("transformer", "transformer_2", "unet", "prior")


def read_index(od_config: Any) -> dict[str, Any]:
    """The checkpoint's model_index.json. It is empty if the checkpoint is not in diffusers' format."""
    try:
        return get_diffusion_model_index(od_config.model, revision=od_config.revision) or {}
    except (OSError, ValueError):  # omni goes on to look for its other formats, and reports what it misses
        return {}


def diffusers_class(od_config: Any) -> Any:
    """The class that diffusers would load, or None if there is none or the user has asked for another pipeline."""
    name = read_index(od_config).get("_class_name")
    if not isinstance(name, str) or od_config.custom_pipeline_args or od_config.model_class_name not in (None, name):
        return None
    return getattr(diffusers, name, None)


def choose_back_end(enrich: Callable[[Any], None], od_config: Any) -> None:
    """Wraps omni's reading of a checkpoint's metadata, which differs by back end."""
    pipeline_class = diffusers_class(od_config) if od_config.diffusion_load_format == "default" else None
    if pipeline_class and (reason := _reason_for_diffusers(pipeline_class.__name__, od_config)):
        logger.info("ATOM chose omni's diffusers back end, because %s.", reason)
        od_config.diffusion_load_format = "diffusers"
    enrich(od_config)


def _reason_for_diffusers(name: str, od_config: Any) -> str | None:
    if name not in DiffusionModelRegistry.get_supported_archs():
        return f"omni has no {name} of its own"
    if name == "StableDiffusionXLPipeline":
        fault = (
            "omni's own SDXL pipeline ignores the checkpoint's scheduler, UNet config and force_zeros_for_empty_prompt"
        )
        if not _needs_native(od_config):
            return fault
        logger.warning("The options given rule out the diffusers back end, and %s.", fault)
    return None


def _needs_native(od_config: Any) -> bool:
    """Whether an option is set that the diffusers back end lacks."""
    return bool(
        od_config.parallel_config.world_size > 1
        or od_config.cache_backend not in (None, "none")
        or resolve_offload(od_config).strategy is not OffloadStrategy.NONE
        or od_config.enforce_eager
        or od_config.quantization_config
        or od_config.lora_path
    )


def unwrapped(pipeline: Any, od_config: Any) -> Any:
    """What holds the scheduler and the models: diffusers' pipeline under that back end, or else omni's own."""
    return pipeline._pipeline if uses_diffusers_adapter(od_config) else pipeline


def denoisers(pipeline: Any) -> list[nn.Module]:
    """The transformers or the UNet of an unwrapped pipeline."""
    if isinstance(pipeline, nn.Module):
        return list(ModuleDiscovery.discover(pipeline).outermost_dits()[1])
    parts = (getattr(pipeline, name, None) for name in _DIFFUSERS_DENOISERS)
    return [part for part in parts if isinstance(part, nn.Module)]
