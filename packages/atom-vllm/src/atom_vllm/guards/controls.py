"""Refuses the calls on a running engine that ATOM cannot carry out.

That happens in the front process: by the time that a worker could raise, vLLM has paused or changed the engine.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.core_client import EngineCoreClient

from atom_core.hosting import releases
from atom_vllm import compat
from atom_vllm.guards import lora
from atom_vllm.guards.options import PAUSE
from atom_vllm.translation import checkpoint

_LORA_METHODS = ("add_lora", "remove_lora", "pin_lora")
_POOLING_TASKS = ("embed", "token_embed", "classify", "token_classify")
_RELEASE = f"releasing memory. {PAUSE}"
_NEW_WEIGHTS = "changing the weights of a running model. Start a new engine on the new checkpoint."
_WORKER_METHODS = {
    **dict.fromkeys(("sleep", "wake_up", "discard", "release_kv_cache_memory"), _RELEASE),
    **dict.fromkeys(("reload_weights", "reset_weights", "update_weights", "update_config"), _NEW_WEIGHTS),
    **dict.fromkeys(("init_weight_transfer_engine", "start_weight_update", "finish_weight_update"), _NEW_WEIGHTS),
    **dict.fromkeys(("save_sharded_state", "save_tensorized_model"), "saving weights. Copy the checkpoint's files."),
}
_CLIENT_METHODS = ("sleep", "release_kv_cache_memory", "collective_rpc", "remove_lora", "pin_lora")


class _GuardedClient:
    """Stands in for the client through which `LLMEngine` or `AsyncLLM` sends every call to its engine."""

    def __init__(self, client: Any, vllm_config: Any) -> None:
        vars(self).update(_client=client, _config=vllm_config)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        method = name.removesuffix("_async")
        return functools.partial(self._call, method, found) if method in _CLIENT_METHODS else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._client, name, value)

    def _call(self, name: str, send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(send, *args, **kwargs)
        only_pauses = name == "sleep" and given["level"] < 1
        method = given["method"] if name == "collective_rpc" else name
        if isinstance(method, str) and method in _WORKER_METHODS and not only_pauses:
            raise VLLMValidationError(f"ATOM does not support {_WORKER_METHODS[method]}")
        if method in _LORA_METHODS:
            lora.require_enabled(self._config)
        return send(*args, **kwargs)


def _arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def guard_client(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the making of an engine's client."""
    vllm_config = _arguments(make, *args, **kwargs)["vllm_config"]
    if not checkpoint.is_served(vllm_config):
        return make(*args, **kwargs)
    if releases.VLLM.is_newer:
        compat.require_methods(EngineCoreClient, [name + end for name in _CLIENT_METHODS for end in ("", "_async")])
    return _GuardedClient(make(*args, **kwargs), vllm_config)


def add_lora(original: Callable[..., Any], engine: Any, lora_request: Any) -> Any:
    """Loading a LoRA adapter ahead of its requests."""
    if checkpoint.is_served(engine.vllm_config):
        lora.check(engine.vllm_config, lora_request.lora_path)
        lora_request = lora.for_workers(lora_request)
    return original(engine, lora_request)


def pool(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Embedding, classifying or scoring through `LLM`. For another task, vLLM advises --convert, which ATOM refuses."""
    is_served = checkpoint.is_served(llm.llm_engine.vllm_config)
    if is_served and llm.runner_type != "pooling":
        remedy = "Start it with --runner pooling."
        raise VLLMValidationError(f"ATOM does not support pooling on an engine that generates. {remedy}")
    task = kwargs.get("pooling_task")
    if is_served and task in _POOLING_TASKS and task not in llm.supported_tasks:
        served = "classify" if "classify" in llm.supported_tasks else "embed"
        if "token_classify" in llm.supported_tasks:
            served = 'encode with pooling_task="token_classify"'
        raise ValueError(f"ATOM cannot do the task {task} with this checkpoint. Call LLM.{served}.")
    return original(llm, *args, **kwargs)
