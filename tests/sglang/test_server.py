"""A real `sglang serve`, with no flag or variable of ATOM's, and the openai client."""

import json
import sys
import urllib.request
from pathlib import Path

import pytest

from tests import checkpoints, servers
from tests.reference import REAL_MODEL


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    flags = ("--model-path", REAL_MODEL, "--max-total-tokens", "11650")
    rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{log.with_name('rendezvous')}"}
    with servers.server("sglang", *flags, log=log, ready="ready to roll", **rendezvous) as client:
        yield client


class TestClient(servers.ClientTests):
    pass


def test_server_info(client):
    with urllib.request.urlopen(str(client.base_url).replace("/v1/", "/server_info")) as response:
        assert json.load(response)["attention_backend"] == "atom"


def test_a_broken_checkpoint_gets_the_cores_words_and_leaves_no_process(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    damage, message = checkpoints.FAULTS["missing tensor"]
    damage(folder)
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", folder, "--skip-tokenizer-init"]
    with servers.process([*command, "--port", servers.free_port()], tmp_path / "log") as started:
        assert started.wait() != 0
        servers.wait_until(lambda: not servers.members(started), 5)
    assert message in (tmp_path / "log").read_text()
