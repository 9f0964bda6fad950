"""What SGLang's HTTP routes would drop from a request, or answer with another status than 400."""

import sys
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request
from fastapi.middleware import Middleware
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest, TranscriptionRequest

from atom_sglang import errors
from atom_sglang.errors import RequestError
from atom_sglang.guards import audio
from atom_sglang.log import logger

NO_PARSER = (
    "ATOM cannot offer tools on a server that has no parser for their calls. "
    "Start it with --tool-call-parser and the name of the model's format, or leave out the tools."
)
_NO_AUDIO = "ATOM cannot serve audio with this model. Start a server on a model that transcribes."
_NO_TRANSLATIONS = "ATOM cannot translate audio in SGLang, which has no route for that. Serve the model with atom-vllm."
# Like the route for audio, these begin a stream with status 200 before the request has been checked.
_GENERATING_PATHS = ("/generate", "/v1/responses", "/v1/messages")


def build_app(original: Any, app: Any) -> Any:
    """Wraps the last moment at which SGLang's app can be changed."""
    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if server is None or app is not server.app:
        return original(app)
    respond = app.exception_handlers[HTTPException]

    async def refuse_unreadable(request: Any, error: Exception) -> Any:
        """A route that fails to read its request would answer 500."""
        logger.error("SGLang failed to read a request.", exc_info=error)
        return await respond(request, errors.unreadable(error))

    def refuse_paths(routes: Any) -> Any:
        async def serve(scope: Any, receive: Any, send: Any) -> None:
            answer = routes
            if scope["type"] == "http" and (refusal := _path_refusal(scope["path"], server.get_global_state())):
                answer = await respond(Request(scope), RequestError(refusal))
            await answer(scope, receive, send)

        return serve

    for kind in (ValueError, *errors.READING_ERRORS):
        app.add_exception_handler(kind, refuse_unreadable)
    app.user_middleware.append(Middleware(refuse_paths))  # the innermost, so that the API key comes first
    return original(app)


def respond_with_error(original: Any, route: Any, message: str, *args: Any, **kwargs: Any) -> Any:
    """As `build_app`, for the OpenAI routes, which catch every exception themselves and call this."""
    if isinstance(error := sys.exception(), errors.READING_ERRORS):
        return original(route, str(errors.unreadable(error)))
    return original(route, message, *args, **kwargs)


async def check_openai(original: Any, route: Any, request: Any, raw_request: Any) -> Any:
    """Wraps the way in of OpenAI's routes, but for /v1/responses."""
    refusal = None
    if isinstance(request, ChatCompletionRequest):
        refusal = _chat_refusal(route, request, await raw_request.json() if raw_request else {})
    elif isinstance(request, CompletionRequest):
        refusal = _completion_refusal(route, request)
    elif isinstance(request, TranscriptionRequest) and not request.audio_duration_s:
        refusal = audio.NOT_AUDIO
    if refusal:
        return route.create_error_response(refusal)
    if getattr(request, "return_hidden_states", False) is True and not getattr(request, "return_meta_info", False):
        # These routes report only the last state, and would find none in an answer of one token.
        request.return_hidden_states = "last"
    return await original(route, request, raw_request)


async def check_responses(original: Any, route: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps /v1/responses, which reads the calls of a model in the Harmony format without any parser."""
    if request.tools and request.tool_choice != "none" and not (route.tool_call_parser or route.use_harmony):
        return route.create_error_response(NO_PARSER)
    return await original(route, request, *args, **kwargs)


async def check_anthropic(original: Any, route: Any, request: Any, raw_request: Any) -> Any:
    """Wraps /v1/messages."""
    is_forbidden = request.tool_choice is not None and request.tool_choice.type == "none"
    blocks = (block for message in request.messages if isinstance(message.content, list) for block in message.content)
    has_tools = request.tools or any(block.type == "tool_addition" for block in blocks)
    if has_tools and not is_forbidden and not route.openai_serving_chat.tool_call_parser:
        return route._error_response(HTTPStatus.BAD_REQUEST, "invalid_request_error", NO_PARSER)
    return await original(route, request, raw_request)


def _path_refusal(path: str, state: Any) -> str | None:
    if path.endswith("/v1/audio/translations"):
        return _NO_TRANSLATIONS
    if path.endswith("/v1/audio/transcriptions") and not state.tokenizer_manager.model_config.atom_audio_window:
        return _NO_AUDIO
    if path.endswith(_GENERATING_PATHS) and not state.tokenizer_manager.model_config.is_generation:
        return errors.GENERATES_NO_TEXT
    return None


def _chat_refusal(route: Any, request: Any, body: dict[str, Any]) -> str | None:
    if body.get("functions"):
        return "ATOM does not support the field functions. Send them as tools."
    has_tools = request.tools or any(getattr(message, "tools", None) for message in request.messages)
    # SGLang sets "none" itself where the request has no tools of its own.
    is_forbidden = body.get("tool_choice", request.tool_choice if request.tools else None) == "none"
    return NO_PARSER if has_tools and not is_forbidden and not route.tool_call_parser else None


def _completion_refusal(route: Any, request: Any) -> str | None:
    if request.suffix and route.template_manager.completion_template_name is None:
        return "ATOM has no template for a suffix. Start the server with --completion-template, or leave it out."
    if request.best_of not in (None, request.n):
        return "ATOM does not support best_of. Ask for n samples with their logprobs, and choose among them."
    return None
