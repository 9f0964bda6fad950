"""Real servers, and what the openai client must get from either host."""

import contextlib
import ipaddress
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.models.reference import REAL_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# A host binds its ports long after they are chosen, so they lie below those that the kernel and SGLang hand out.
PORTS = range(10000, 21000)
DERIVED_PORTS = 256


def free_port():
    """Free along with the ports that SGLang derives from it."""
    for first in random.SystemRandom().sample(PORTS, 100):
        with contextlib.suppress(OSError):
            for port in range(first, first + DERIVED_PORTS):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise OSError(f"Found no {DERIVED_PORTS} free ports in a row in {PORTS}.")


@contextlib.contextmanager
def process(command, log, **variables):
    """In a session of its own, which ends with the block."""
    with log.open("w") as output:
        started = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True, env=os.environ | variables
        )
    try:
        yield started
    finally:
        for member in members(started):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        started.wait()


def members(started):
    """The live processes of a session that `process` began."""
    found = []
    for candidate in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(candidate.pid) == started.pid and candidate.status() != psutil.STATUS_ZOMBIE:
                found.append(candidate)
    return found


def beyond_loopback(processes):
    """The addresses on which these processes listen, and which another machine could reach."""
    sockets = (one for member in processes for one in member.net_connections())
    addresses = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
    assert addresses
    return [one for one in addresses if not ipaddress.ip_address(one.ip.removeprefix("::ffff:")).is_loopback]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextlib.contextmanager
def server(program, *flags, log, ready, **variables):
    """A client of `program serve`. Its attribute `process` is the server."""
    port = free_port()
    command = [Path(sys.executable).with_name(program), "serve", *flags, "--host", "127.0.0.1", "--port", port]
    with process(command, log, **variables) as started:
        while ready not in log.read_text():
            assert started.poll() is None, log.read_text()
            time.sleep(0.5)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        client.process = started
        yield client


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(
        model=REAL_MODEL, messages=messages, **{"temperature": 0, "max_tokens": 24} | options
    )


def text(client, *arguments, **options):
    return chat(client, *arguments, **options).choices[0].message.content


class ClientTests:
    """A host's suite inherits these, and supplies `client` and its `log`."""

    def test_start_up_log(self, client, log):
        for line in ("ATOM is serving", "atom_core.models.llama.Llama", "ATOM kernels: cpu (", "ATOM cache: 0.25 GiB"):
            assert line in log.read_text()

    def test_nothing_listens_beyond_its_host(self, client):
        assert not beyond_loopback(members(client.process))

    def test_chat_and_streaming(self, client):
        answer = text(client)
        assert "Paris" in answer
        pieces = [chunk.choices[0].delta.content or "" for chunk in chat(client, stream=True)]
        assert len(pieces) > 3
        assert "".join(pieces) == answer

    def test_seeded_sampling(self, client):
        story = [{"role": "user", "content": "Invent a story."}]
        # The first request fills the prefix cache. In bfloat16 a hit rounds differently from a miss.
        _, first, again, other = (text(client, story, temperature=1, top_p=0.95, seed=seed) for seed in (0, 1, 1, 2))
        assert first == again != other

    def test_logprobs(self, client):
        for entry in chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content:
            top = [alternative.logprob for alternative in entry.top_logprobs]
            assert len(top) == 3
            assert entry.logprob == max(top) <= 0

    def test_json_schema(self, client):
        properties = {"city": {"enum": ["Paris", "Rome"]}, "is_large": {"type": "boolean"}}
        schema = {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        answer = json.loads(text(client, response_format=wanted, max_tokens=80))
        assert answer["city"] == "Paris"
        assert isinstance(answer["is_large"], bool)

    def test_concurrent_requests_get_their_own_answers(self, client):
        capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Germany": "Berlin"}
        with ThreadPoolExecutor(15) as pool:
            questions = [
                [{"role": "user", "content": f"What is the capital of {country}?"}] for country in capitals
            ] * 3
            answers = list(pool.map(lambda messages: text(client, messages), questions))
        assert all(city in answer for city, answer in zip([*capitals.values()] * 3, answers, strict=True))

    @pytest.mark.parametrize(
        "options",
        [
            {"prompt": [1, 99999]},
            {"prompt": [1] * 9000},
            {"prompt": "a", "top_p": 2},
            {"prompt": "a", "logit_bias": {"99999": 1}},
        ],
        ids=["token id", "too long", "top_p", "logit_bias"],
    )
    def test_a_bad_request_fails_alone(self, client, options):
        assert_fails_alone(client, options)


def assert_fails_alone(client, options):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model=REAL_MODEL, **options)
    assert "Paris" in text(client)


def assert_a_killed_rank_ends_all(client, title, in_flight, error):
    """Within the times that docs/parallelism.md states."""
    assert not any(request.done() for request in in_flight)
    [member for member in members(client.process) if title in " ".join(member.cmdline())][-1].kill()
    for request in in_flight:
        assert isinstance(request.exception(timeout=30), error)
    wait_until(lambda: not members(client.process), 60)
