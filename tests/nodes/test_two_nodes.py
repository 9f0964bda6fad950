"""Two network namespaces as two nodes, joined by a veth pair. Needs root and iproute2: `make test-nodes`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.models import reference
from tests.support.models.checkpoints import prompt
from tests.support.nodes import ADDRESSES, two_nodes
from tests.support.vllm.engines import SERVER_FLAGS


@pytest.fixture
def nodes():
    with two_nodes() as made:
        yield made


def ask_cluster(nodes, commands, ready, script, folder):
    """Starts a command on each node, and returns the JSON that `script` prints on the first."""
    logs = [folder / f"node{rank}" for rank in range(len(nodes))]
    with contextlib.ExitStack() as stack:
        for rank, (node, command) in enumerate(zip(nodes, commands, strict=True)):
            address = ADDRESSES[rank]
            variables = {"VLLM_HOST_IP": address, "SGLANG_HOST_IP": address, "GLOO_SOCKET_IFNAME": "wire"}
            stack.enter_context(servers.process([*node, *command, "--node-rank", rank], logs[rank], **variables))
        servers.wait_until(lambda: ready in logs[0].read_text(), 300)
        answer = subprocess.check_output([*nodes[0], sys.executable, "-c", script])
    assert "ATOM is serving" in logs[1].read_text()
    return json.loads(answer)


def test_vllm_tp_across_two_nodes(tiny, tmp_path, nodes):
    model = tiny("deepseek-v3")
    ids = prompt(33)
    serve = [Path(sys.executable).with_name("vllm"), "serve", model, *SERVER_FLAGS, "--tensor-parallel-size", 2]
    serve += ["--enable-expert-parallel", "--nnodes", 2, "--master-addr", ADDRESSES[0]]
    commands = [[*serve, "--host", "127.0.0.1"], [*serve, "--headless"]]
    client = "openai.OpenAI(base_url='http://127.0.0.1:8000/v1', api_key='none')"
    script = f"import openai; from tests.support.vllm.engines import complete; print(complete({client}, {ids}, 12))"
    answer = ask_cluster(nodes, commands, "Application startup complete", script, tmp_path)
    assert [answer] == reference.greedy(model, [ids], 12)


def test_sglang_tp_across_two_nodes(tiny, tmp_path, nodes):
    model = tiny("deepseek-v3")
    ids = prompt(33)
    serve = [Path(sys.prefix).with_name("sglang") / "bin/sglang", "serve", "--model-path", model, "--tp-size", 2]
    serve += ["--dtype", "float32", "--context-length", 256, "--max-total-tokens", 2048, "--skip-tokenizer-init"]
    serve += ["--nnodes", 2, "--dist-init-addr", f"{ADDRESSES[0]}:5000"]
    request = {"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}
    script = f"import requests; print(requests.post('http://127.0.0.1:30000/generate', json={request}).text)"
    answer = ask_cluster(nodes, [serve, serve], "ready to roll", script, tmp_path)
    assert [answer["output_ids"]] == reference.greedy(model, [ids], 12)
