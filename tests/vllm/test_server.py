"""A real `vllm serve`, with no flag or variable of ATOM's, and the openai client."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.reference import REAL_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", REAL_MODEL, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen([*command, *FLAGS], stdout=output, stderr=output, start_new_session=True)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.5)
        yield client
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(
        model=REAL_MODEL, messages=messages, **{"temperature": 0, "max_tokens": 24} | options
    )


def text(client, *arguments, **options):
    return chat(client, *arguments, **options).choices[0].message.content


def test_start_up_log(client, log):
    for line in ("ATOM is serving", "atom_core.models.llama.Llama", "ATOM kernels: cpu (", "ATOM cache: 0.25 GiB"):
        assert line in log.read_text()


def test_chat_and_streaming(client):
    answer = text(client)
    assert "Paris" in answer
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(client, stream=True)]
    assert len(pieces) > 3
    assert "".join(pieces) == answer


def test_seeded_sampling(client):
    story = [{"role": "user", "content": "Invent a story."}]
    # The first request fills the prefix cache. In bfloat16 a hit rounds differently from a miss.
    _, first, again, other = (text(client, story, temperature=1, top_p=0.95, seed=seed) for seed in (0, 1, 1, 2))
    assert first == again != other


def test_logprobs(client):
    for entry in chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(top) == 3
        assert entry.logprob == max(top) <= 0


def test_json_schema(client):
    properties = {"city": {"enum": ["Paris", "Rome"]}, "is_large": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    answer = json.loads(text(client, response_format=wanted, max_tokens=80))
    assert answer["city"] == "Paris"
    assert isinstance(answer["is_large"], bool)


def test_concurrent_requests_get_their_own_answers(client):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Germany": "Berlin"}
    with ThreadPoolExecutor(15) as pool:
        questions = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in capitals] * 3
        answers = list(pool.map(lambda messages: text(client, messages), questions))
    assert all(city in answer for city, answer in zip([*capitals.values()] * 3, answers, strict=True))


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
        {"prompt": [1, 99999]},
        {"prompt": [1] * 9000},
        {"prompt": "a", "top_p": 2},
        {"prompt": "a", "logit_bias": {"99999": 1}},
        {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(1025)), 1)},
        {"prompt": "a", "extra_body": {"allowed_token_ids": list(range(1025))}},
        {"prompt": "a", "extra_body": {"stop_token_ids": list(range(3, 131)), "min_tokens": 1}},
        {"prompt": "a", "extra_body": {"structured_outputs": {"regex": "("}}},
    ],
    ids=["token id", "too long", "top_p", "logit_bias", "many biases", "many allowed", "many stops", "regex"],
)
def test_a_bad_request_fails_alone(client, options):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model=REAL_MODEL, **options)
    assert "Paris" in text(client)
