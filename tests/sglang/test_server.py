"""A real `sglang serve`, with no flag or variable of ATOM's, and the openai client."""

import json
import re
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from benchmarks import fairness
from tests.support import servers
from tests.support.models import checkpoints
from tests.support.models.faults import FAULTS
from tests.support.models.reference import REAL_MODEL


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    flags = ("--model-path", REAL_MODEL, "--max-total-tokens", "11650", "--tool-call-parser", "qwen")
    with servers.server("sglang", *flags, log=log, ready="ready to roll") as client:
        yield client


def test_a_prompt_beside_a_stream_goes_in_small_chunks(client, log):
    """The first test of this server, which has therefore timed no prompt yet."""
    before = len(log.read_text())
    fairness.race(client, REAL_MODEL, length=400)
    chunks = [int(size) for size in re.findall(r"#new-token: (\d+)", log.read_text()[before:])]
    assert 64 in chunks
    assert max(chunks) <= 4 * 64


class TestClient(servers.ClientTests):
    pass


def test_tools_are_taken_once_there_is_a_parser(client):
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    assert "Paris" in servers.text(client, tools=[tool])


def test_server_info(client):
    with urllib.request.urlopen(str(client.base_url).replace("/v1/", "/server_info")) as response:
        assert json.load(response)["attention_backend"] == "atom"


def test_a_broken_checkpoint_gets_the_cores_words_and_leaves_no_process(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    damage, message = FAULTS["missing tensor"]
    damage(folder)
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", folder, "--skip-tokenizer-init"]
    with servers.process([*command, "--port", servers.free_port()], tmp_path / "log") as started:
        assert started.wait() != 0
        servers.wait_until(lambda: not servers.members(started), 5)
    printed = (tmp_path / "log").read_text()
    assert message in printed.splitlines()[-1]
    assert "Traceback" not in printed


@pytest.mark.slow
def test_a_killed_rank_ends_the_requests_and_the_server(tiny, tmp_path):
    flags = ("--model-path", tiny("deepseek-v3"), "--skip-tokenizer-init", "--tp-size", 2, "--max-total-tokens", 8192)
    with (
        servers.server("sglang", *flags, log=tmp_path / "log", ready="ready to roll") as client,
        ThreadPoolExecutor() as pool,
    ):
        body = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 2400}}
        in_flight = [
            pool.submit(client.post, str(client.base_url).replace("/v1/", "/generate"), cast_to=object, body=body)
        ]
        time.sleep(1)
        servers.assert_a_killed_rank_ends_all(client, "scheduler_TP1", in_flight, openai.APIError)


@pytest.mark.slow
def test_a_model_that_embeds_refuses_a_stream_before_it_begins(tiny, tmp_path):
    flags = ("--model-path", tiny("llama"), "--skip-tokenizer-init", "--is-embedding")
    with servers.server("sglang", *flags, log=tmp_path / "log", ready="ready to roll") as client:
        for path in ("/generate", "/v1/responses", "/v1/messages"):
            url = str(client.base_url).replace("/v1/", path)
            with pytest.raises(openai.BadRequestError, match="ATOM generates no text"):
                client.post(url, cast_to=object, body={"input_ids": [1, 2], "stream": True})
