"""vLLM's prefill and decode servers, each on a node of its own."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support import servers
from tests.support.models import reference
from tests.support.models.checkpoints import prompt
from tests.support.nodes import ADDRESSES, two_nodes
from tests.support.vllm.connectors import PREFILL, through_nixl
from tests.support.vllm.engines import SERVER_FLAGS

NEW_TOKENS = 12


class Server:
    """Its API is a socket in the file system, which the test reaches from outside the node."""

    def __init__(self, stack, node, address, model, transfer, folder):
        folder.mkdir()
        self.node = node
        self.log = folder / "log"
        command = [Path(sys.executable).with_name("vllm"), "serve", model, *SERVER_FLAGS, "--block-size", 16]
        command += ["--uds", "api", "--kv-transfer-config", json.dumps(transfer)]
        self.running = stack.enter_context(contextlib.ExitStack())
        starting = servers.process(
            [*node, "env", "-C", folder, *command], self.log, VLLM_NIXL_SIDE_CHANNEL_HOST=address
        )
        self.process = self.running.enter_context(starting)
        transport = httpx.HTTPTransport(uds=str(folder / "api"))
        self.http = stack.enter_context(httpx.Client(transport=transport, base_url="http://localhost", timeout=120))

    def wait(self):
        servers.wait_until(lambda: "startup complete" in self.log.read_text() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log.read_text()

    def freeze(self):
        for member in servers.members(self.process):
            member.send_signal(signal.SIGSTOP)

    def kill(self):
        self.running.close()

    def post(self, token_ids, params):
        body = {"prompt": token_ids, "temperature": 0, "max_tokens": NEW_TOKENS, "return_token_ids": True}
        return self.http.post("/v1/completions", json=body | {"kv_transfer_params": params})

    def prefill(self, token_ids):
        return self.post(token_ids, PREFILL).raise_for_status().json()["kv_transfer_params"]

    def decode(self, token_ids, params):
        return self.post(token_ids, params).raise_for_status().json()["choices"][0]["token_ids"]

    def metric(self, name):
        return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)[1])

    def listens_on(self):
        lines = subprocess.check_output([*self.node, "ss", "-ltnH"], text=True).splitlines()
        return {re.sub(r"\[::ffff:|\]|:\d+$", "", line.split()[3]) for line in lines}


@pytest.fixture
def start(tmp_path_factory):
    with two_nodes() as nodes, contextlib.ExitStack() as stack:
        # Another network, on which nothing may listen.
        for command in ("link add other type veth peer name far", "address add 10.78.0.1/24 dev other"):
            subprocess.run([*nodes[0], "ip", *command.split()], check=True)
        for link in ("other", "far"):
            subprocess.run([*nodes[0], "ip", "link", "set", link, "up"], check=True)

        def server(index, model, policy="fail"):
            transfer = through_nixl(("kv_producer", "kv_consumer")[index], policy, kv_lease_duration=12)
            folder = tmp_path_factory.mktemp("node") / "server"
            return Server(stack, nodes[index], ADDRESSES[index], model, transfer, folder)

        yield server


def assert_tokens_of_one_alone(model, prefill, decode, seed):
    prompts = [prompt(length, seed + length) for length in (40, 150)]
    received = decode.metric("external_prefix_cache_hits_total")
    assert [decode.decode(ids, prefill.prefill(ids)) for ids in prompts] == reference.greedy(model, prompts, NEW_TOKENS)
    assert decode.metric("external_prefix_cache_hits_total") - received == sum(len(ids) - 1 for ids in prompts)


def test_a_dense_model_and_errors_when_the_prefill_node_is_lost(tiny, start):
    model = tiny("llama")
    prefill = start(0, model)
    decode = start(1, model)
    prefill.wait()
    decode.wait()
    assert_tokens_of_one_alone(model, prefill, decode, seed=0)
    assert prefill.listens_on() == {ADDRESSES[0], "127.0.0.1"}

    def assert_fails(token_ids, params):
        response = decode.post(token_ids, params)
        assert response.status_code == 500
        assert "could not get this prompt's cache" in response.text
        assert [decode.decode(token_ids, None)] == reference.greedy(model, [token_ids], NEW_TOKENS)

    def set_link(state):
        subprocess.run([*prefill.node, "ip", "link", "set", "wire", state], check=True)

    ids = prompt(60, seed=1)
    params = prefill.prefill(ids)
    set_link("down")
    assert_fails(ids, params)
    set_link("up")
    servers.wait_until(lambda: decode.metric("kv_cache_usage_perc") == 0, 120)

    # vLLM sends what it has refused to its engine all the same.
    assert decode.post(ids, {"do_remote_prefill": True}).status_code == 400
    ids = prompt(60, seed=2)
    params = prefill.prefill(ids)
    prefill.kill()
    assert_fails(ids, params)


def test_an_mla_model_and_either_server_dying(tiny, start):
    model = tiny("deepseek-v3")
    prefill = start(0, model)
    decode = start(1, model)
    prefill.wait()
    decode.wait()
    assert_tokens_of_one_alone(model, prefill, decode, seed=0)

    ids = prompt(60, seed=1)
    prefill.prefill(ids)
    assert prefill.metric("kv_cache_usage_perc") > 0
    decode.kill()
    decode = start(1, model, "recompute")
    servers.wait_until(lambda: prefill.metric("kv_cache_usage_perc") == 0, 120)
    decode.wait()
    assert_tokens_of_one_alone(model, prefill, decode, seed=1)

    ids = prompt(60, seed=2)
    params = prefill.prefill(ids)
    prefill.freeze()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(decode.decode, ids, params)
        servers.wait_until(lambda: decode.metric("kv_cache_usage_perc") > 0, 120)  # the transfer has begun
        prefill.kill()
    assert [answer.result()] == reference.greedy(model, [ids], NEW_TOKENS)
