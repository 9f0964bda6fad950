"""Refuses the calls on a running engine that ATOM cannot carry out.

That happens in the front process: by the time that a worker could raise, vLLM has paused or changed the engine.
"""

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError

from atom_vllm.guards import lora
from atom_vllm.guards.options import PAUSE
from atom_vllm.translation import checkpoint

_LORA_METHODS = ("add_lora", "remove_lora", "pin_lora")
_RELEASE = f"releasing memory. {PAUSE}"
_NEW_WEIGHTS = "changing the weights of a running model. Start a new engine on the new checkpoint."
_WORKER_METHODS = {
    **dict.fromkeys(("sleep", "wake_up", "discard"), _RELEASE),
    **dict.fromkeys(("reload_weights", "reset_weights", "update_weights", "update_config"), _NEW_WEIGHTS),
    **dict.fromkeys(("init_weight_transfer_engine", "start_weight_update", "finish_weight_update"), _NEW_WEIGHTS),
    **dict.fromkeys(("save_sharded_state", "save_tensorized_model"), "saving weights. Copy the checkpoint's files."),
}


def _refuse(vllm_config: Any, what: str) -> None:
    if checkpoint.is_served(vllm_config):
        raise VLLMValidationError(f"ATOM does not support {what}")


def _require_lora(vllm_config: Any) -> None:
    if vllm_config.lora_config is None:
        _refuse(vllm_config, lora.NOT_ENABLED)


def sleep(original: Callable[..., Any], engine: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
    """Level 0 only pauses the scheduler."""
    if level >= 1:
        _refuse(engine.vllm_config, _RELEASE)
    return original(engine, level, *args, **kwargs)


def release(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Giving back the cache's memory."""
    _refuse(engine.vllm_config, _RELEASE)
    return original(engine, *args, **kwargs)


def add_lora(original: Callable[..., Any], engine: Any, lora_request: Any) -> Any:
    """Loading a LoRA adapter ahead of its requests."""
    if checkpoint.is_served(engine.vllm_config):
        lora.check(engine.vllm_config, lora_request.lora_path)
        lora_request = lora.for_workers(lora_request)
    return original(engine, lora_request)


def change_lora(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Removing or pinning a LoRA adapter."""
    _require_lora(engine.vllm_config)
    return original(engine, *args, **kwargs)


def load_lora(original: Callable[..., Any], models: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """The server's route, which would report the engine's refusal as a fault of its own."""
    vllm_config = models.engine_client.vllm_config
    if checkpoint.is_served(vllm_config) and request.lora_path:
        lora.check(vllm_config, request.lora_path)
    return original(models, request, *args, **kwargs)


def call_workers(original: Callable[..., Any], engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Any method of the workers, by name."""
    if isinstance(method, str) and method in _WORKER_METHODS:
        _refuse(engine.vllm_config, _WORKER_METHODS[method])
    if method in _LORA_METHODS:
        _require_lora(engine.vllm_config)
    return original(engine, method, *args, **kwargs)


def pool(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Embedding, classifying or scoring through `LLM`."""
    vllm_config = llm.llm_engine.vllm_config
    if vllm_config.model_config.runner_type != "pooling":
        _refuse(vllm_config, "pooling on an engine that generates. Start it with --runner pooling.")
    return original(llm, *args, **kwargs)
