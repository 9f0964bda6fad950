"""Ollama's routes. SGLang drops most of their fields, and the last piece of text in a stream."""

import contextlib
import copy
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

from atom_sglang.errors import RequestError
from atom_sglang.guards import routes

_REFUSED_FIELDS = ("tools", "images", "think", "suffix", "template", "context", "logprobs")
# Ollama's name for each option, and SGLang's.
_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")},
    "num_predict": "max_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "seed": "sampling_seed",
    "stop": "stop",
}
# These say how Ollama would load the model, which this server has already done.
_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "numa")


class _Manager:
    """Sits between one request's route and the tokenizer manager."""

    def __init__(self, manager: Any, sampling: dict[str, Any]) -> None:
        self._manager = manager
        self._sampling = sampling

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    async def generate_request(self, obj: Any, raw_request: Any) -> AsyncIterator[Any]:
        """The route takes no text from the chunk that ends a stream, so that chunk comes twice."""
        obj.sampling_params = {"max_new_tokens": obj.sampling_params["max_new_tokens"]} | self._sampling
        async with contextlib.aclosing(self._manager.generate_request(obj, raw_request)) as chunks:
            async for chunk in chunks:
                if obj.stream and chunk["meta_info"]["finish_reason"] is not None:
                    yield chunk | {"meta_info": {}}
                yield chunk


async def handle(original: Any, route: Any, request: Any, raw_request: Any) -> Any:
    """Wraps /api/chat and /api/generate."""
    body = await raw_request.json()
    if body.get("tools") and not route.tokenizer_manager.config_value("tool_call_parser"):
        raise RequestError(f"{routes.NO_PARSER} With a parser, send them to /v1/chat/completions.")
    for part in (body, *body.get("messages", ())):
        for name in filter(part.get, (*_REFUSED_FIELDS, "tool_calls")):
            raise RequestError(f"ATOM does not support {name} on Ollama's routes. Use /v1/chat/completions.")
    if request.think is False and "think" in str(getattr(route.tokenizer_manager.tokenizer, "chat_template", "")):
        raise RequestError(
            "ATOM cannot turn thinking off on Ollama's routes. Use /v1/chat/completions, with chat_template_kwargs."
        )
    route = copy.copy(route)
    route.tokenizer_manager = _Manager(route.tokenizer_manager, _sampling(request))
    response = await original(route, request, raw_request)
    if isinstance(response, StreamingResponse):
        # Once the status has gone out, a refusal could only break the connection.
        lines = aiter(response.body_iterator)
        response.body_iterator = _chained(await anext(lines), lines)
    return response


def _sampling(request: Any) -> dict[str, Any]:
    options = request.options or {}
    if unknown := sorted(options.keys() - {*_OPTIONS, *_LOAD_OPTIONS}):
        raise RequestError(f"ATOM does not support the option {unknown[0]!r:.80} on Ollama's routes. Leave it out.")
    sampling = {_OPTIONS[name]: value for name, value in options.items() if name in _OPTIONS}
    # Ollama's ways to say "no limit" and "no seed".
    if sampling.get("max_new_tokens") in (-1, -2):
        sampling["max_new_tokens"] = None
    if sampling.get("sampling_seed") == -1:
        del sampling["sampling_seed"]
    if request.format is not None:
        sampling["json_schema"] = json.dumps({"type": "object"} if request.format == "json" else request.format)
    return sampling


async def _chained(first: Any, rest: AsyncIterator[Any]) -> AsyncIterator[Any]:
    yield first
    async for line in rest:
        yield line
