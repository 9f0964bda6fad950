"""A real `vllm serve`, with no flag or variable of ATOM's, and the openai client."""

import json

import pytest

from tests.support import servers
from tests.support.models.reference import REAL_MODEL
from tests.support.servers import chat

FLAGS = [
    *("--kv-cache-memory-bytes", str(256 << 20)),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    *("--reasoning-parser", "granite", "--structured-outputs-config.enable_in_reasoning=True"),
]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    with servers.server("vllm", REAL_MODEL, *FLAGS, log=log, ready="Application startup complete") as client:
        yield client


class TestClient(servers.ClientTests):
    pass


def test_tool_and_reasoning_parsers(client):
    """The model is too small to write either by itself, so a grammar makes it."""

    def reply(forced, **options):
        return (
            chat(client, max_tokens=120, extra_body={"structured_outputs": {"choice": [forced]}}, **options)
            .choices[0]
            .message
        )

    tool = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}
    (call,) = reply(
        '<tool_call>{"name": "look_up", "arguments": {"city": "Paris"}}</tool_call>', tools=[tool]
    ).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("look_up", {"city": "Paris"})
    message = reply("Here is my thought process: easy Here is my response: Paris")
    assert (message.reasoning.strip(), message.content.strip()) == ("easy", "Paris")


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(1025)), 1)},
        {"prompt": "a", "extra_body": {"allowed_token_ids": list(range(1025))}},
        {"prompt": "a", "extra_body": {"stop_token_ids": list(range(3, 131)), "min_tokens": 1}},
        {"prompt": "a", "extra_body": {"structured_outputs": {"regex": "("}}},
    ],
    ids=["many biases", "many allowed", "many stops", "regex"],
)
def test_a_request_beyond_the_runners_limits_fails_alone(client, options):
    servers.assert_fails_alone(client, options)
