"""A stream's tool calls come out whole, however much of them one burst holds."""

import json

import pytest

pytestmark = pytest.mark.every_version

CALLS = [json.dumps({"name": "look_up", "arguments": {"city": city}}) for city in ("Paris", "Rome")]


@pytest.fixture(scope="module")
def tools():
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return [Tool(type="function", function={"name": "look_up", "parameters": {"type": "object"}})]


def cities(calls):
    arguments = ("".join(call.parameters for call in calls if call.tool_index == index) for index in range(len(CALLS)))
    return [json.loads(text)["city"] for text in arguments]


def test_text_and_two_calls_in_one_burst(tools):
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    burst = "Let me see.\n" + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in CALLS)
    text, calls = FunctionCallParser(tools, "qwen").parse_stream_chunk(burst)
    assert text.strip() == "Let me see."
    assert cities(calls) == ["Paris", "Rome"]


def test_required_calls_in_one_burst(tools):
    from sglang.srt.function_call.json_array_parser import JsonArrayParser

    parser = JsonArrayParser()
    burst = f"[{','.join(CALLS)}]"
    if hasattr(parser, "parse_streaming_segments"):
        calls = [call for result in parser.parse_streaming_segments(burst, tools) for call in result.calls]
    else:
        calls = parser.parse_streaming_increment(burst, tools).calls
    assert cities(calls) == ["Paris", "Rome"]
