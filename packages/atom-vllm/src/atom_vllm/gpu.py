"""With ATOM_GPU=1: vLLM's own platform, worker and graph capture, around ATOM's model."""

from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode

from atom_core.errors import CheckpointError, UnsupportedError
from atom_vllm import checkpoint, compat, refusals
from atom_vllm.log import logger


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
            raise UnsupportedError("On a GPU, ATOM does not support LoRA. Drop --enable-lora.")
        refusals.check(vllm_config)
        checkpoint.take_over(vllm_config)
    except (CheckpointError, UnsupportedError) as reason:
        load_config.load_format = chosen_format
        logger.warning("ATOM is leaving %s to vLLM's own model: %s", model_config.model, reason)
        return
    if model_config.multimodal_config is not None:
        refusals.restrict_media(model_config.multimodal_config)
    if compat.has("cache_config.enable_extensible_kv_cache"):  # which vLLM would turn on after this
        vllm_config.cache_config.enable_extensible_kv_cache = False
    # vLLM sizes state by its own model of this name, and the core's is all float32.
    vllm_config.cache_config.mamba_cache_dtype = vllm_config.cache_config.mamba_ssm_cache_dtype = "float32"
    compilation = vllm_config.compilation_config
    compilation.mode = CompilationMode.NONE
    captures = not model_config.enforce_eager and compilation.cudagraph_mode != CUDAGraphMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY if captures else CUDAGraphMode.NONE
