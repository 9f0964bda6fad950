"""The HTTP server's side of a request."""

import asyncio
from collections.abc import Callable
from typing import Any

from vllm_omni.entrypoints.openai import api_server
from vllm_omni.entrypoints.openai.stores import VIDEO_STORE

from atom_omni.serving import signals

_POLL_SECONDS = 0.2
_ROUTES_THAT_RUN_ON = ("/v1/images/edits", "/v1/videos/sync")


def cancel_on_disconnect() -> None:
    """Omni's other routes that generate already end when their client leaves."""
    for route in api_server.router.routes:
        if route.path in _ROUTES_THAT_RUN_ON and not hasattr(route.endpoint, "__wrapped__"):
            route.endpoint = route.dependant.call = api_server.with_cancellation(route.endpoint)


def leave_frames_unset(default_params: Callable[[Any], Any], handler: Any) -> Any:
    """Wraps the defaults of a video. Omni's 1 could not be told from a request for a single frame."""
    params = default_params(handler)
    if params.num_frames == 1:
        params.num_frames = None
    return params


async def report_progress(
    generate: Callable[..., Any], handler: Any, prompt: Any, gen_params: Any, request_id: str, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the generation of a video, and keeps its job's progress up to date meanwhile."""
    updates = asyncio.create_task(_update_job(request_id))
    try:
        return await generate(handler, prompt, gen_params, request_id, *args, **kwargs)
    finally:
        updates.cancel()


async def _update_job(job_id: str) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if percent := signals.progress(job_id):
            await VIDEO_STORE.update_fields(job_id, {"progress": percent})
