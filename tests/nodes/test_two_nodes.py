"""Two network namespaces as two nodes, joined by a veth pair. Needs root and iproute2: `make test-nodes`."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import reference, servers
from tests.checkpoints import prompt
from tests.vllm.engines import SERVER_FLAGS

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def nodes():
    names = [f"atom-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield [("ip", "netns", "exec", name) for name in names]


def test_tp_across_two_nodes(tiny, tmp_path, nodes):
    model, ids = tiny("deepseek-v3"), prompt(33)
    serve = [Path(sys.executable).with_name("vllm"), "serve", model, *SERVER_FLAGS, "--tensor-parallel-size", 2]
    serve += ["--enable-expert-parallel", "--nnodes", 2, "--master-addr", ADDRESSES[0]]
    logs = [tmp_path / f"node{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for rank, flags in enumerate([("--host", "127.0.0.1"), ("--headless",)]):
            variables = {"VLLM_HOST_IP": ADDRESSES[rank], "GLOO_SOCKET_IFNAME": "wire"}
            stack.enter_context(
                servers.process([*nodes[rank], *serve, "--node-rank", rank, *flags], logs[rank], **variables)
            )
        servers.wait_until(lambda: "Application startup complete" in logs[0].read_text(), 300)
        client = "openai.OpenAI(base_url='http://127.0.0.1:8000/v1', api_key='none')"
        script = f"import openai; from tests.vllm.engines import complete; print(complete({client}, {ids}, 12))"
        answer = subprocess.check_output([*nodes[0], sys.executable, "-c", script])
    assert [json.loads(answer)] == reference.greedy(model, [ids], 12)
    assert "ATOM is serving" in logs[1].read_text()
