"""Granite 3's tool calls, in SGLang's own parser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

CALLS = [{"name": "weather", "arguments": {"city": "Paris <]"}}, {"name": "weather", "arguments": {}}]


def new_parser():
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    from atom_sglang.translation import listed_calls

    listed_calls.register()
    return FunctionCallParser([Tool(type="function", function={"name": "weather", "parameters": {}})], "granite")


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("text", "plain", "calls"),
    [
        (f"a <b. <|tool_call|>{json.dumps(CALLS)}", "a <b. ", CALLS),
        (f"<tool_call> {json.dumps(CALLS[0])}", "", CALLS[:1]),
        ('<|tool_call|>[{"name": "wea', '<|tool_call|>[{"name": "wea', []),
        ("1 <tool", "1 <tool", []),
    ],
)
def test_a_stream_in_any_pieces_gives_what_the_whole_text_does(text, plain, calls):
    def check(results):
        found = [call for result in results for call in result.calls]
        assert "".join(result.normal_text for result in results) == plain
        assert [{"name": call.name, "arguments": json.loads(call.parameters)} for call in found] == calls
        return [call.tool_index for call in found]

    parser = new_parser()
    check([parser.detector.detect_and_parse(text, parser.tools)])

    @given(st.sets(st.integers(0, len(text))))
    def stream(cuts):
        detector = new_parser().detector
        pieces = (text[start:end] for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True))
        results = [detector.parse_streaming_increment(piece, parser.tools) for piece in pieces]
        assert check([*results, detector.finish(parser.tools)]) == list(range(len(calls)))

    stream()
