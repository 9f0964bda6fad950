"""Tool calls that are a marker and then a list in JSON, for which SGLang has no parser."""

import itertools
import json
from typing import Any

from sglang.srt.function_call.base_format_detector import BaseFormatDetector
from sglang.srt.function_call.core_types import StreamingParseResult, StructureInfo
from sglang.srt.function_call.function_call_parser import FunctionCallParser

from atom_core.hosting.parsers import LIST_MARKERS, LISTED_CALLS


class ListDetector(BaseFormatDetector):
    """A stream gets the calls whole, once their list has ended."""

    def __init__(self) -> None:
        super().__init__()
        self.bot_token = LIST_MARKERS[0]
        self._held = ""
        self._indices = itertools.count()

    def has_tool_call(self, text: str) -> bool:
        return any(marker in text for marker in LIST_MARKERS)

    def detect_and_parse(self, text: str, tools: Any) -> Any:
        before, calls, after = self._split(text, tools)
        return StreamingParseResult(normal_text=before + after, calls=calls)

    def parse_streaming_increment(self, new_text: str, tools: Any) -> Any:
        before, calls, self._held = self._split(self._held + new_text, tools)
        for call in calls:
            call.tool_index = next(self._indices)
        return StreamingParseResult(normal_text=before, calls=calls)

    def finish(self, tools: Any) -> Any:
        """A list that never ended is text."""
        text = self._held
        self._held = ""
        return StreamingParseResult(normal_text=text)

    def _split(self, text: str, tools: Any) -> tuple[str, list[Any], str]:
        """The plain text, the calls of any whole list, and what may yet become one."""
        found = [(text.index(marker), marker) for marker in LIST_MARKERS if marker in text]
        if not found:
            plain = len(text) - max(self._ends_with_partial_token(text, marker) for marker in LIST_MARKERS)
            return text[:plain], [], text[plain:]
        start, marker = min(found)
        rest = text[start + len(marker) :].lstrip()
        try:
            listed, end = json.JSONDecoder().raw_decode(rest)
        except ValueError:
            return text[:start], [], text[start:]
        listed = listed if isinstance(listed, list) else [listed]
        calls = self.parse_base_json([one for one in listed if isinstance(one, dict)], tools)
        if not calls:
            return text, [], ""
        later_text, later_calls, held = self._split(rest[end:], tools)
        return text[:start] + later_text, calls + later_calls, held

    def structure_info(self) -> Any:
        return lambda name: StructureInfo(
            begin=f'{self.bot_token}[{{"name": {json.dumps(name)}, "arguments": ', end="}]", trigger=self.bot_token
        )


def register() -> None:
    """Before SGLang reads its flags, whose choices come from this table."""
    FunctionCallParser.ToolCallParserEnum.setdefault(LISTED_CALLS, ListDetector)
