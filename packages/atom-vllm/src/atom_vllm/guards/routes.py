"""Answers with status 400, and the cause, on a server's routes that its model or its flags cannot serve."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

from fastapi import HTTPException
from fastapi.middleware import Middleware
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform

from atom_core.hosting.limits import begin_request
from atom_vllm.guards import lora
from atom_vllm.translation import checkpoint

# vLLM leaves out the routes of other tasks than the model's, and would answer only "Not Found".
_NEEDS = {
    "a model that generates text": (
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
    ),
    "an embedding model, or a decoder with --runner pooling": ("/v1/embeddings", "/v2/embed", "/pooling"),
    "a classifier": ("/classify",),
    "an embedding model, or a classifier with one label": (
        "/score",
        "/v1/score",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
    ),
    "a model that transcribes": ("/v1/audio/transcriptions", "/v1/audio/translations"),
}
_NO_PARSER = (
    "ATOM cannot return tool calls, because this server has no parser for them. "
    "Start it with --enable-auto-tool-choice and the model's --tool-call-parser, or leave out the tools."
)
_BATCH = "/v1/chat/completions/batch"
# The routes that load a LoRA adapter, and the field for its path. They would report a refusal as the server's fault.
_LORA_FIELDS = {"/v1/load_lora_adapter": "lora_path", "/adapters": "src"}


def build_app(build_middleware_stack: Callable[..., Any], app: Any) -> Any:
    """Wraps the last step of making any FastAPI app. vLLM's own is known by its arguments."""
    if hasattr(getattr(app.state, "args", None), "enable_auto_tool_choice"):
        app.user_middleware.append(Middleware(_screening))  # as the innermost, it comes after the API key
        if not current_platform.is_cuda_alike():  # where the model may be vLLM's own
            _add_refusals(app)
    return build_middleware_stack(app)


def _add_refusals(app: Any) -> None:
    remedies = {path: f"Start a server on {need}." for need, paths in _NEEDS.items() for path in paths}
    for path, remedy in remedies.items():
        # After vLLM's own, which win where they exist.
        app.add_api_route(path, _refusal(path, remedy), methods=["POST"], response_model=None, include_in_schema=False)


def _refusal(path: str, remedy: str) -> Callable[[], NoReturn]:
    def refuse() -> NoReturn:
        raise VLLMValidationError(f"ATOM cannot serve {path} with this model. {remedy}")

    return refuse


def require_tool_parser(render: Callable[..., Any], renderer: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the rendering of any route's chat. Without a parser, some routes would return a call as plain text."""
    wants_calls = getattr(request, "tools", None) and getattr(request, "tool_choice", "none") != "none"
    if wants_calls and getattr(renderer.parser, "tool_parser_cls", None) is None:
        raise VLLMValidationError(_NO_PARSER, parameter="tools")
    return render(renderer, request, *args, **kwargs)


def _screening(app: Any) -> Any:
    """A body is checked as its route reads it, so a route that the server does not offer checks nothing."""

    async def screened(scope: Any, receive: Any, send: Any) -> None:
        begin_request()  # the engine gets each prompt of a batch apart, but the server keeps all their answers
        route = next((path for path in (_BATCH, *_LORA_FIELDS) if scope.get("path", "").endswith(path)), "")
        body = bytearray()

        async def receive_and_check() -> Any:
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                _check_body(route, body, scope["app"].state.vllm_config)
            return message

        await app(scope, receive_and_check if route else receive, send)

    return screened


def _check_body(route: str, body: bytearray, vllm_config: Any) -> None:
    """FastAPI would put its own words in place of any other error than an HTTPException."""
    try:
        fields = json.loads(body)
    except ValueError:  # which the route reports
        return
    if not (isinstance(fields, dict) and checkpoint.is_served(vllm_config)):
        return
    if route == _BATCH and fields.get("tools"):  # which vLLM would drop
        raise HTTPException(400, "ATOM cannot use tools in a batch of chats. Send each chat to /v1/chat/completions.")
    if route in _LORA_FIELDS and isinstance(path := fields.get(_LORA_FIELDS[route]), str) and path:
        try:
            lora.check(vllm_config, path)
        except VLLMValidationError as error:
            raise HTTPException(400, str(error)) from error
