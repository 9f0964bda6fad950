"""With ATOM_GPU=1: vLLM's own platform, worker and graph capture, around ATOM's model."""

from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode

from atom_core.errors import CheckpointError, UnsupportedError
from atom_core.hosting import startup
from atom_core.hosting.refusals import NO_LORA_ON_GPU
from atom_vllm import compat
from atom_vllm.guards import refusals
from atom_vllm.log import logger
from atom_vllm.translation import checkpoint


def take_over(vllm_config: Any) -> None:
    """What ATOM does not implement stays with vLLM's own model."""
    model_config = vllm_config.model_config
    load_config = vllm_config.load_config
    if model_config is None:
        return
    chosen_format = load_config.load_format
    try:
        if vllm_config.speculative_config:
            refusals.check_speculation_on_gpu(vllm_config.speculative_config)
        if vllm_config.lora_config:
            raise UnsupportedError(f"{NO_LORA_ON_GPU} Drop --enable-lora.")
        refusals.check(vllm_config)
        checkpoint.take_over(vllm_config)
    except (CheckpointError, UnsupportedError) as reason:
        load_config.load_format = chosen_format
        logger.warning("ATOM is leaving %s to vLLM's own model: %s", model_config.model, reason)
        return
    if model_config.multimodal_config is not None:
        refusals.restrict_media(model_config.multimodal_config)
        # vLLM's own model of this name may take raw pixels and normalize them itself. The core's does not.
        model_config.multimodal_config.mm_device_do_normalize = False
    if compat.has(vllm_config, "cache_config.enable_extensible_kv_cache"):  # which vLLM would turn on after this
        vllm_config.cache_config.enable_extensible_kv_cache = False
    # vLLM sizes state by its own model of this name, and the core's is all float32.
    vllm_config.cache_config.mamba_cache_dtype = vllm_config.cache_config.mamba_ssm_cache_dtype = "float32"
    # It tunes vLLM's own layers, through a step that lacks the plans of recurrent ones.
    vllm_config.kernel_config.enable_flashinfer_autotune = False
    vllm_config.compilation_config.mode = CompilationMode.NONE
    vllm_config.compilation_config.cudagraph_mode = _graph_mode(vllm_config)


def _graph_mode(vllm_config: Any) -> CUDAGraphMode:
    asked = vllm_config.compilation_config.cudagraph_mode
    if vllm_config.model_config.enforce_eager or asked == CUDAGraphMode.NONE:
        return CUDAGraphMode.NONE
    # AITER's prefill, what images add between layers, and the draft loop each need Python in a step with prompts.
    needs_python = torch.version.hip or checkpoint.image_geometry(vllm_config) or vllm_config.speculative_config
    if needs_python or asked == CUDAGraphMode.FULL_DECODE_ONLY:
        return CUDAGraphMode.FULL_DECODE_ONLY
    return CUDAGraphMode.FULL


def offer_config(apply_defaults: Any, platform: type, vllm_config: Any) -> None:
    """The platform is vLLM's own, so ATOM's hook into the config has to be added to it."""
    take_over(vllm_config)
    apply_defaults(platform, vllm_config)


def propose_with_the_core(load_model: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Before vLLM's own proposer would load a head of its own."""
    from atom_vllm.translation.draft_loop import Proposer

    if runner.speculative_config and checkpoint.is_served(runner.vllm_config):
        runner.speculator = Proposer(runner)
    return load_model(runner, *args, **kwargs)


def leave_room_for_drafts(determine: Any, worker: Any) -> int:
    """Wraps the sizing of the cache."""
    size = determine(worker)
    speculator = getattr(worker.model_runner.get_model(), "speculator", None)
    return startup.leave_room_for_drafts(size, speculator)
