"""Carries the digest of each request's LoRA adapter from the front process, through the scheduler, to the workers."""

from typing import Any

import msgspec


def stamped(lora_request: Any, digest: str) -> Any:
    """A copy that holds `digest`, in a field that the engine does not otherwise read."""
    return msgspec.structs.replace(lora_request, base_model_name=digest)


def stamped_digest(lora_request: Any) -> str:
    """What `stamped` has left."""
    return str(lora_request.base_model_name)
