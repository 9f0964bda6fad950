"""LoRA in the front process: an adapter is checked there, and named by the digest of its files.

That digest salts the prefix cache and tells the workers which weights to use. So whatever becomes of an adapter's
name, number or folder, no request meets what another adapter has cached.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError

from atom_core.checkpoint import peft
from atom_core.checkpoint.files import local_lora, locate_lora
from atom_core.errors import CheckpointError, UnsupportedError
from atom_core.models.base.lora import plan_lora
from atom_vllm.log import shorten_paths
from atom_vllm.translation import checkpoint, lora_digests


@dataclass(frozen=True)
class _Checked:
    file_status: object
    digest: str


# By engine and path.
_checked: dict[tuple[str, str], _Checked] = {}


def require_enabled(vllm_config: Any) -> None:
    """Raises on an engine that was started without LoRA."""
    if vllm_config.lora_config is None:
        message = "ATOM does not support LoRA on an engine that was started without it. Start it with --enable-lora."
        raise VLLMValidationError(message, parameter="lora_request")


def check(vllm_config: Any, path: str) -> str:
    """The digest of an adapter that fits the model. If its files are gone, that of the copy which was loaded."""
    require_enabled(vllm_config)
    key = (vllm_config.instance_id, str(local_lora(path) or path))
    try:
        folder = locate_lora(path)
        status = peft.file_status(folder)
    except CheckpointError as error:
        if key in _checked:
            return _checked[key].digest
        raise _refusal(error) from error
    if key not in _checked or _checked[key].file_status != status:
        try:
            plan_lora(checkpoint.planned(vllm_config), folder)
            _checked[key] = _Checked(status, peft.digest(folder))
        except (CheckpointError, UnsupportedError) as error:
            raise _refusal(error) from error
    return _checked[key].digest


def stamp(request: Any, vllm_config: Any) -> None:
    """Gives an engine's request its adapter's digest, which also salts its cached pages."""
    digest = check(vllm_config, request.lora_request.lora_path)
    request.lora_request = lora_digests.stamped(for_workers(request.lora_request), digest)
    request.cache_salt = f"{digest}{request.cache_salt or ''}"


def for_workers(lora_request: Any) -> Any:
    """With a folder's whole path, so that a worker never takes it for a name on the hub."""
    folder = local_lora(lora_request.lora_path)
    return msgspec.structs.replace(lora_request, lora_path=str(folder)) if folder else lora_request


def _refusal(error: Exception) -> Exception:
    refusal: Exception = VLLMValidationError(shorten_paths(str(error)), parameter="lora_path")
    return refusal
