"""Carries the digest of each request's LoRA adapter from the front process, through the scheduler, to the workers."""

from collections.abc import Callable
from typing import Any

import msgspec


def stamped(lora_request: Any, digest: str) -> Any:
    """A copy that holds `digest`, in a field that the engine does not otherwise read."""
    return msgspec.structs.replace(lora_request, base_model_name=digest)


def stamped_digest(lora_request: Any) -> str:
    """What `stamped` has left."""
    return str(lora_request.base_model_name)


def note_requests(schedule: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the choice of a step. Workers would otherwise know nothing of the requests that wait or are preempted."""
    output = schedule(scheduler, *args, **kwargs)
    if scheduler.lora_config:
        unfinished = (request for request in scheduler.requests.values() if request.lora_request)
        output.atom_digests = {request.request_id: stamped_digest(request.lora_request) for request in unfinished}
    return output


def noted_digests(scheduler_output: Any) -> dict[str, str]:
    """What `note_requests` has left: by request, for all that have an adapter."""
    digests: dict[str, str] = scheduler_output.atom_digests
    return digests
