"""LoRA in the front process: whether the server takes adapters, and how a request gets hold of its own."""

import asyncio
import contextlib
from typing import Any

from atom_sglang.errors import RequestError


def require_enabled() -> None:
    """Raises unless the server was started with LoRA."""
    from sglang.srt.runtime_context import get_lora

    if not get_lora().enable_lora:
        raise RequestError("ATOM does not support LoRA on a server that was started without it. Give --enable-lora.")


async def acquire(original: Any, manager: Any, obj: Any) -> None:
    """Wraps SGLang's taking of a request's adapters, in the front process. It reloads those that were evicted.

    Requests that reload take turns, or each could evict what another has just loaded and not yet taken.
    """
    names = {obj.lora_path} if isinstance(obj.lora_path, str) else set(obj.lora_path) - {None}
    if names <= manager.lora_registry.get_all_adapters().keys():
        with contextlib.suppress(ValueError):  # one was evicted at this very moment
            await original(manager, obj)
            return
    async with vars(manager).setdefault("atom_reloading", asyncio.Lock()):
        # Loading one of several adapters may evict another of them, if other requests have kept the rest in use.
        for _ in range(len(names) - 1):
            with contextlib.suppress(ValueError):
                await original(manager, obj)
                return
        await original(manager, obj)
