"""SGLang's prefill and decode servers, each in a network namespace of its own. Needs Mooncake, too."""

import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import requests

from tests.support import servers
from tests.support.models import checkpoints, images, letters
from tests.support.models.checkpoints import prompt
from tests.support.nodes import ADDRESSES, namespaces, two_nodes

pytest.importorskip("sglang")

FLAGS = ("--dtype", "float32", "--context-length", 512, "--chunked-prefill-size", 64, "--page-size", 16)
TINY = ("--skip-tokenizer-init", "--max-total-tokens", 2048)
ROLES = ("prefill", "decode")
SHORT_WAITS = {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "15", "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "15"}
AS_A_HEALTH_CHECK = {"rid": "HEALTH_CHECK_1", "log_metrics": False, "sampling_params": {"max_new_tokens": 1}}
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload([__name__, "sglang.srt.entrypoints.http_server", "atom_sglang.patches"])
_rooms = itertools.count(1, 1000)


def enter(namespace):
    """Moves this thread into a network namespace."""
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def serve(namespace, flags, log, variables):
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    os.setsid()
    enter(namespace)
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)
    with log.open("a") as output, mock.patch("multiprocessing.set_start_method"):
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        load_plugins()
        launch_server(prepare_server_args(list(map(str, flags))))


class Server:
    """Its processes fork from one that has imported SGLang."""

    def __init__(self, namespace, address, port, flags, log, variables):
        flags = [*FLAGS, "--host", address, "--port", port, *flags]
        variables = {"SGLANG_HOST_IP": address, **SHORT_WAITS, **variables}
        log.touch()
        self.process = _FORKING.Process(target=serve, args=(namespace, flags, log, variables))
        self.process.start()
        self.log = log
        self._url = f"http://{address}:{port}"
        self._clients = ThreadPoolExecutor(initializer=enter, initargs=(namespace,))

    def wait(self):
        def has_started():
            return all(line in self.log.read_text() for line in ("Uvicorn running", "ready to roll"))

        servers.wait_until(lambda: has_started() or not self.process.is_alive(), 300)
        assert self.process.is_alive(), self.log.read_text()
        return self

    def send(self, body):
        """Returns a function that waits for the answer."""
        response = self._clients.submit(requests.post, f"{self._url}/generate", json=body, timeout=40)
        return lambda: response.result().json()

    def is_healthy(self):
        return self._clients.submit(requests.get, f"{self._url}/health_generate", timeout=120).result().ok

    def kill(self):
        for member in servers.members(self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.join()
        self._clients.shutdown()


@pytest.fixture
def start(tmp_path):
    """Starts the server of a role, or with None one that does both."""
    counter = itertools.count()
    with two_nodes(), contextlib.ExitStack() as stack:

        def start(role, model, *flags, **variables):
            rank = int(role == "decode")
            mode = ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "mooncake_tcp"] if role else []
            flags = ["--model-path", model, *mode, *flags]
            log = tmp_path / f"{role}{next(counter)}.log"
            server = Server(namespaces()[rank], ADDRESSES[rank], 30000 if role else 30001, flags, log, variables)
            stack.callback(server.kill)
            return server

        yield start


def request(prompts, **sampling):
    sampling = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True} | sampling
    return {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}


def paired(body):
    """As a router would send it to both."""
    room = next(_rooms)
    if isinstance(body.get("input_ids", [0])[0], list):
        count = len(body["input_ids"])
        return body | {"bootstrap_host": [ADDRESSES[0]] * count, "bootstrap_room": list(range(room, room + count))}
    return body | {"bootstrap_host": ADDRESSES[0], "bootstrap_room": room}


def ask(prefill, decode, body, **only_for_prefill):
    body = paired(body)
    waits = [prefill.send(body | only_for_prefill), decode.send(body)]
    return [wait() for wait in waits][1]


def bits(answer):
    """Each token with its logprob."""
    if isinstance(answer, list):
        return list(map(bits, answer))
    assert "output_ids" in answer, answer
    return answer["meta_info"]["output_token_logprobs"]


def error_of(answer):
    assert "output_ids" not in answer, answer
    return json.dumps(answer)


KINDS = {
    "dense": ("llama", ()),
    "latent": ("deepseek-v3", ()),
    "sparse": ("deepseek-v32", ()),
    "some windows": ("gpt-oss", ("--disable-hybrid-swa-memory",)),
    "tp": ("llama", ("--tp-size", 2)),
}


@pytest.mark.parametrize(("name", "flags"), KINDS.values(), ids=KINDS.keys())
def test_two_servers_give_the_bits_of_one(tiny, start, name, flags):
    tight = {"decode": ("--max-total-tokens", 512)}
    started = [start(role, tiny(name), *TINY, *flags, *tight.get(role, ())) for role in (*ROLES, None)]
    prefill, decode, alone = (server.wait() for server in started)
    prompts = [prompt(length, seed=length) for length in (1, 16, 33, 150)]
    for body in (
        request(prompts),
        request(prompts),  # from the prefill server's radix cache
        request(prompts[2], max_new_tokens=1),
        request(prompt(448)),  # nearly all of the decode server's cache
        request(prompts[2], temperature=1, sampling_seed=7, repetition_penalty=1.5, frequency_penalty=1),
    ):
        assert bits(ask(prefill, decode, body)) == bits(alone.send(body)())

    crowd = request([prompt(20, seed) for seed in range(4)], max_new_tokens=250)
    answers = ask(prefill, decode, crowd)
    assert bits(answers) == bits(alone.send(crowd)())
    assert any(answer["meta_info"]["num_retractions"] for answer in answers)
    assert "no room in the cache" in error_of(decode.send(paired(request(prompt(500), max_new_tokens=3)))())
    assert prefill.is_healthy()
    assert decode.is_healthy()

    ids = prompts[3]
    for changes in (
        {"input_ids": ids[:20]},
        {"input_ids": ids[:-1]},
        {"input_ids": ids * 2},
        {"input_ids": ids[::-1]},
        {"cache_salt": "a"},
    ):
        assert "other tokens" in error_of(ask(prefill, decode, request(ids), **changes))
    salted = request(ids) | {"cache_salt": "a"}
    assert bits(ask(prefill, decode, salted)) == bits(alone.send(salted)())

    banned = {str(token): -1e9 for token in range(checkpoints.VOCABULARY)}
    assert error_of(ask(prefill, decode, request(prompts[2], logit_bias=banned)))
    for changes, message in [
        ({"bootstrap_host": "a/b"}, "bootstrap_host"),
        ({"bootstrap_room": None}, "bootstrap_room"),
        ({"bootstrap_room": 2**64}, "bootstrap_room"),
        ({"sampling_params": {"n": 2}}, "n above 1|n > 1|n>1"),
        ({"top_logprobs_num": 129}, "top logprobs"),
        ({"token_ids_logprob": [3]}, "token_ids_logprob"),
        ({"logprob_start_len": 0}, "prompt's logprobs"),
        (AS_A_HEALTH_CHECK, "HEALTH_CHECK"),
    ]:
        for server in (prefill, decode):
            assert re.search(message, error_of(server.send(paired(request(prompts[2])) | changes)()))


def test_images(tiny, start, tmp_path):
    model = images.save(tiny("qwen2.5-vl"), tmp_path)
    folders = {"prefill": shutil.copytree(model, tmp_path / "elsewhere")}
    started = [start(role, folders.get(role, model), "--max-total-tokens", 2048) for role in (*ROLES, None)]
    prefill, decode, alone = (server.wait() for server in started)
    body = request([]) | {"text": "[5]<|vision_start|><|image_pad|><|vision_end|>[7]"}
    del body["input_ids"]
    body["image_data"] = images.url(images.PICTURES[0])
    assert bits(ask(prefill, decode, body)) == bits(alone.send(body)())
    turned = images.url(images.PICTURES[0].rotate(180))
    assert "other tokens, images" in error_of(ask(prefill, decode, body, image_data=turned))


@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
def test_a_grammar_outlives_a_retraction(tiny, start, tmp_path, backend):
    model = letters.with_tokenizer(tiny("llama"), tmp_path)
    started = [start(role, model, "--max-total-tokens", 512, "--grammar-backend", backend) for role in ROLES]
    prefill, decode = (server.wait() for server in started)
    pattern = "([a-m][n-z]){100}"
    crowd = request([prompt(20, seed) for seed in range(4)], regex=pattern, max_new_tokens=250, ignore_eos=False)
    answers = ask(prefill, decode, crowd)
    assert any(answer["meta_info"]["num_retractions"] for answer in answers)
    assert all(re.fullmatch(pattern, answer["text"]) for answer in answers)


def test_requests_end_when_a_server_dies_and_other_weights_are_refused(tiny, start, tmp_path):
    other = checkpoints.copy(tiny("llama"), tmp_path)
    name = "model.layers.0.self_attn.v_proj.weight"
    checkpoints.edit_tensors(other, lambda tensors: tensors.update({name: -tensors[name]}))
    body = request(prompt(150))
    started = [start(role, tiny("llama"), *TINY) for role in ROLES]
    prefill, decode = (server.wait() for server in started)
    expected = bits(ask(prefill, decode, body))

    waiting = decode.send(paired(body))
    prefill.kill()
    assert error_of(waiting())
    assert error_of(decode.send(paired(body))())

    prefill = start("prefill", other, *TINY).wait()
    assert "It differs in: weights." in error_of(ask(prefill, decode, body))
    prefill.kill()

    on_disk = ["--enable-hierarchical-cache", "--hicache-storage-backend", "file", "--file-storage-path", tmp_path]
    prefill = start("prefill", tiny("llama"), *TINY, *on_disk).wait()
    assert bits(ask(prefill, decode, body)) == expected
    servers.wait_until(lambda: list(tmp_path.glob("atom-*/*.bin")), 60)

    # The decode server has offered its pages by the time that it dies.
    orphan = paired(body)
    decode.send(orphan)
    assert bits(ask(prefill, decode, body)) == expected
    decode.kill()
    waits = [prefill.send(orphan), prefill.send(paired(body))]
    assert all(error_of(wait()) for wait in waits)
    # Without heartbeats, the next one notices a new prefill server only when a request has timed out.
    decode = start("decode", tiny("llama"), *TINY, SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL="3600").wait()
    assert bits(ask(prefill, decode, body)) == expected
    prefill.kill()
    prefill = start("prefill", other, *TINY).wait()
    assert error_of(ask(prefill, decode, body))
    assert "It differs in: weights." in error_of(ask(prefill, decode, body))
