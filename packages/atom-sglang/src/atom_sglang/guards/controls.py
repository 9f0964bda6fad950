"""SGLang's control calls, which its routes and `Engine` both make through the tokenizer manager."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from pydantic import BaseModel

from atom_core.errors import UnsupportedError
from atom_core.hosting.refusals import HostFeature
from atom_sglang.errors import RequestError
from atom_sglang.guards import fields, lora

_FEATURES = (
    HostFeature(
        "LoRA adapters from tensors", "Save the adapter, and load its folder.", ("load_lora_adapter_from_tensors",)
    ),
    HostFeature(
        "changing weights while serving",
        "Save the new checkpoint to another folder, and restart the server on it.",
        (
            "update_weights_from_disk",
            "update_weights_from_distributed",
            "update_weights_from_ipc",
            "update_weights_from_tensor",
            "begin_weight_update",
            "end_weight_update",
            "plugin_weight_update",
            "init_weights_update_group",
            "destroy_weights_update_group",
        ),
    ),
    HostFeature(
        "reading weights from a server",
        "Read the checkpoint's files.",
        (
            "get_weights_by_name",
            "check_weights",
            "init_weights_send_group_for_remote_instance",
            "send_weights_to_remote_instance",
        ),
    ),
    HostFeature(
        "releasing a server's memory",
        "Stop the server, and start it again when it is needed.",
        ("release_memory_occupation", "resume_memory_occupation", "checkpoint_prepare", "checkpoint_restore"),
    ),
    HostFeature(
        "changing cache tiers while serving",
        "Choose them at start. To empty a prompt cache on disk, delete its folder.",
        ("attach_hicache_storage", "detach_hicache_storage", "clear_hicache_storage", "update_cache_linker"),
    ),
    HostFeature(
        "a corpus of n-grams from outside a request",
        "Put the text in the prompt.",
        ("add_external_corpus", "remove_external_corpus", "list_external_corpora"),
    ),
    HostFeature(
        "recording or moving experts",
        "Leave out this call: the experts stay where they were loaded.",
        (
            "start_expert_distribution_record",
            "stop_expert_distribution_record",
            "dump_expert_distribution_record",
            "scale_elastic_ep",
        ),
    ),
    HostFeature("changing a server's role", "Restart it with another --disaggregation-mode.", ("pd_role_switch",)),
)
NOT_IN_EVERY_RELEASE = ("checkpoint_prepare", "checkpoint_restore", "plugin_weight_update", "update_cache_linker")
_CHECKED: dict[str, type[BaseModel]] = {
    "configure_logging": fields.Logging,
    "open_session": fields.NewSession,
    "set_internal_state": fields.InternalState,
    "slow_down": fields.SlowDown,
    "update_weight_version": fields.WeightVersion,
}


@functools.cache
def wrappers() -> dict[str, Callable[..., Any]]:
    """For each method of the tokenizer manager that is refused or checked, its wrapper."""
    refused = {
        name: functools.partial(_refuse, feature.refusal(name)) for feature in _FEATURES for name in feature.names
    }
    checked = {name: functools.partial(_check, model) for name, model in _CHECKED.items()}
    loras = dict.fromkeys(("load_lora_adapter", "unload_lora_adapter"), _change_loras)
    return {**refused, **checked, **loras, "_execute_profile": _profile}


def refuse_saving(original: Any, updater: Any, params: Any) -> NoReturn:
    """In the scheduler, which hands the error to `Engine`. The core's weights are in no layout that SGLang reads."""
    raise UnsupportedError("ATOM does not support saving a model. Copy the checkpoint's files.")


def _refuse(message: str, original: Any, manager: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise RequestError(message)


def _check(model: type[BaseModel], original: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    for name, value in fields.parse(model, obj):
        setattr(obj, name, value)
    return original(manager, obj, *args, **kwargs)


async def _change_loras(original: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    lora.require_enabled()
    fields.parse(fields.LoraChange, obj)
    # If its client left midway, the front process and the scheduler would disagree on what is loaded.
    return await asyncio.shield(original(manager, obj, *args, **kwargs))


async def _profile(original: Any, manager: Any, req: Any) -> Any:
    fields.parse(fields.Profile, req)
    try:
        return await original(manager, req)
    except RuntimeError as error:  # the scheduler declined, as when nothing is being profiled
        raise RequestError(str(error)) from None
