"""Answers with status 400, and the cause, on a server's routes that its model or its flags cannot serve."""

from collections.abc import Callable
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError

from atom_vllm.guards import limits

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
}
_AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
_NO_PARSER = (
    "ATOM cannot return tool calls, because this server has no parser for them. "
    "Start it with --enable-auto-tool-choice and the model's --tool-call-parser, or leave out the tools."
)


def build_app(build_middleware_stack: Callable[..., limits.App], app: Any) -> limits.App:
    """Wraps the last step of making any FastAPI app. vLLM's own is known by its arguments."""
    if not hasattr(getattr(app.state, "args", None), "enable_auto_tool_choice"):
        return build_middleware_stack(app)
    remedies = {path: f"Start a server on {need}." for need, paths in _NEEDS.items() for path in paths}
    remedies |= dict.fromkeys(_AUDIO, "It does not support audio, so send a transcript to a route for text.")
    for path, remedy in remedies.items():
        # After vLLM's own, which win where they exist.
        app.add_api_route(path, _refusal(path, remedy), methods=["POST"], response_model=None, include_in_schema=False)
    return limits.tally_each_request(build_middleware_stack(app))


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


def refuse_batched_tools(render: Callable[..., Any], server: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the rendering of a batch of chats, which would drop the tools."""
    if getattr(request, "tools", None):
        remedy = "Send each chat to /v1/chat/completions."
        raise VLLMValidationError(f"ATOM cannot use tools in a batch of chats. {remedy}", parameter="tools")
    return render(server, request, *args, **kwargs)
