"""Gives SGLang's parsers of streamed tool calls a burst's text in pieces of about a token.

With more at once they drop the text before a call, and in some releases its arguments.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from atom_core.hosting import patching
from atom_core.hosting.patching import Patch

_PARSER = "sglang.srt.function_call.function_call_parser:FunctionCallParser"
# A marker, such as <tool_call> or [TOOL_CALLS], may be one token, which a parser does not expect in parts.
_PIECE = re.compile(r"<[^<>]*>|\[/?[A-Z_]+\]| ?\w+|\s+|[^\w\s<\[]+|.")


def patches() -> Iterator[Patch]:
    """For the parsers that the installed release has."""
    reason = "finds whole tool calls in a stream of bursts"
    if patching.exists(target := f"{_PARSER}.parse_stream_segments"):
        yield Patch(target, _parse_segments, reason)
    else:
        yield Patch(f"{_PARSER}.parse_stream_chunk", _parse_chunk, reason)
        target = "sglang.srt.function_call.json_array_parser:JsonArrayParser.parse_streaming_increment"
        yield Patch(target, _parse_array, reason)


def _pieces(text: str) -> list[str]:
    return _PIECE.findall(text) or [""]


def _parse_segments(parse: Callable[..., Any], parser: Any, chunk_text: str, *args: Any, **kwargs: Any) -> list[Any]:
    """The other arguments tell of the stream's end."""
    *earlier, last = _pieces(chunk_text)
    segments: list[Any] = []
    for results in [*(parse(parser, piece) for piece in earlier), parse(parser, last, *args, **kwargs)]:
        for text, calls in results:
            if segments and not segments[-1][1]:  # each segment becomes an event, so text is joined again
                text = segments.pop()[0] + text
            segments.append((text, calls))
    return segments


def _parse_chunk(parse: Callable[..., Any], parser: Any, chunk_text: str) -> tuple[str, list[Any]]:
    results = [parse(parser, piece) for piece in _pieces(chunk_text)]
    return "".join(text for text, _ in results), [call for _, calls in results for call in calls]


def _parse_array(parse: Callable[..., Any], parser: Any, new_text: str, tools: Any) -> Any:
    whole, *later = [parse(parser, piece, tools) for piece in _pieces(new_text)]
    for result in later:
        whole.normal_text += result.normal_text
        whole.calls += result.calls
    return whole
