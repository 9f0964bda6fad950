"""Whatever one client of `vllm serve` sends, it gets an answer or the cause, and other clients notice nothing."""

import json

import httpx
import openai
import pytest

from atom_core.runtime.sampling import ALL_BANNED
from tests.support import fuzzing, servers
from tests.support.fuzzing import Route
from tests.support.models import fragile, heads, images
from tests.support.vllm import request_fields

_FLAGS = ("--served-model-name", "model", "--dtype", "float32", "--max-model-len", 256)
_CACHE = ("--kv-cache-memory-bytes", 64 << 20)
_OPTIONS = {"ready": "Application startup complete"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fragile.save(tmp_path_factory.mktemp("fragile"))


@pytest.fixture(scope="module")
def client(folder):
    flags = (*_FLAGS, *_CACHE, "--reasoning-parser", "deepseek_r1")
    flags += ("--structured-outputs-config.enable_in_reasoning=True",)
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with servers.server("vllm", folder, *flags, log=folder / "log", **_OPTIONS, **variables) as client:
        yield client


def base_url(client):
    return str(client.base_url).removesuffix("/v1/")


def complete(client, prompt=(1, 2, 3, 1, 2), **fields):
    body = {"temperature": 0, "max_tokens": 12, "return_token_ids": True} | fields
    return client.completions.create(
        model="model", prompt=list(prompt), stream=body.pop("stream", False), extra_body=body
    )


def steady(client):
    return complete(client).choices[0].token_ids


def assert_survives(client, messages, **options):
    routes = [
        Route("/v1/completions", {"prompt": [4, 5, 4, 5, 4], "max_tokens": 3}, request_fields.COMPLETION),
        Route("/v1/chat/completions", {"messages": messages, "max_tokens": 3}, request_fields.CHAT),
    ]
    fuzzing.assert_survives(base_url(client), routes, lambda: steady(client), **options)


def test_every_field_has_extreme_values():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    assert set(CompletionRequest.model_fields) <= set(request_fields.COMPLETION)
    assert set(ChatCompletionRequest.model_fields) <= set(request_fields.CHAT)


@pytest.mark.parametrize("values_per_field", [3, pytest.param(None, marks=pytest.mark.slow)])
def test_extreme_requests(client, values_per_field):
    assert_survives(client, [{"role": "user", "content": "<think>Hi"}], values_per_field=values_per_field)


def end_chats_with_a_plain_token(folder):
    """vLLM's server probes what follows the last added token, and does not start if it finds nothing there."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["x"] = tokenizer["model"]["vocab"].pop("[198]")
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["content"] != "[198]"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("x")


@pytest.mark.slow
def test_extreme_requests_with_images_and_drafts(tmp_path):
    folder = images.save(heads.WithHead("qwen3.5").save(tmp_path / "qwen3.5"), tmp_path)
    end_chats_with_a_plain_token(folder)
    # Qwen's tokenizer class would add a token for these that the model lacks, which a grammar back end cannot take.
    roles = dict.fromkeys(("eos_token", "pad_token", "unk_token"), "[197]")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | roles))
    flags = (*_FLAGS, *_CACHE, "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')
    with servers.server("vllm", folder, *flags, log=tmp_path / "log", **_OPTIONS) as client:
        assert_survives(client, images.messages([images.url(images.PICTURES[0])]), combinations=300)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"prompt": [1, fragile.POISON]}, 500, "ATOM computed logits that are not finite"),
        ({"allowed_token_ids": [fragile.POISON], "n": 3, "temperature": 1}, 500, "ATOM computed logits that are not"),
        ({"allowed_token_ids": [fragile.END], "min_tokens": 2}, 400, ALL_BANNED),
        ({"allowed_token_ids": [0], "structured_outputs": {"regex": "a+"}, "temperature": 1}, 400, ALL_BANNED),
        ({"n": 2, "seed": 2**63 - 1, "temperature": 1}, 400, "ATOM needs the seeds"),
    ],
    ids=["NaN at once", "NaN later", "min_tokens", "grammar", "seed"],
)
def test_the_client_is_told_the_cause(client, fields, status, message, stream):
    expected = steady(client)
    route = Route("/v1/completions", {"prompt": [1, 2], "temperature": 0, "stream": stream}, {})
    reply = fuzzing.send(base_url(client), route, fields)
    assert reply.status == status
    assert message in reply.text
    assert steady(client) == expected


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/sleep?level=1", {}, "releasing memory"),
        ("/collective_rpc", {"method": "reload_weights"}, "changing the weights"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "absent"}, "LoRA"),
        ("/v1/completions", {"prompt_embeds": "AAAA"}, "prompt embeddings"),
    ],
)
def test_a_refused_call_leaves_the_server_running(client, path, body, message):
    expected = steady(client)
    reply = fuzzing.send(base_url(client), Route(path, body, {}), {})
    assert 400 <= reply.status < 500
    assert f"ATOM does not support {message}" in reply.text
    assert steady(client) == expected


def test_pausing_and_resetting_change_no_answer(client):
    expected = steady(client)
    stream = complete(client, stream=True, max_tokens=200, ignore_eos=True)
    resets = ("/reset_prefix_cache?reset_running_requests=true", "/reset_mm_cache", "/reset_encoder_cache")
    for path in (*resets, "/sleep?level=0&mode=keep", "/wake_up"):
        assert fuzzing.send(base_url(client), Route(path, {}, {}), {}).status == 200
    streamed = [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert streamed == complete(client, max_tokens=200, ignore_eos=True).choices[0].token_ids
    assert steady(client) == expected


TOOL = {"name": "look_up", "parameters": {"type": "object", "properties": {}}}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "tools": [{"type": "function", "function": TOOL}]}, "parser"),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", **TOOL}]}, "--tool-call-parser"),
        (
            "/v1/messages",
            {"messages": HELLO, "max_tokens": 2, "tools": [{"name": "look_up", "input_schema": TOOL["parameters"]}]},
            "--tool-call-parser",
        ),
        (
            "/v1/chat/completions/batch",
            {"messages": [HELLO], "tools": [{"type": "function", "function": TOOL}]},
            "tools",
        ),
        ("/v1/embeddings", {"input": "Hi"}, "an embedding model"),
        ("/v1/audio/transcriptions", {}, "a model that transcribes"),
        ("/v1/rerank", {"query": "Hi", "documents": ["Ho"]}, "a classifier with one label"),
        ("/v1/completions", {"prompt": [1] * 200, "n": 4096, "prompt_logprobs": 20}, "at most 8388608 logprobs"),
        ("/v1/completions", {"prompt": [[1]] * 1000, "n": 2, "max_tokens": 255, "logprobs": 20}, "8388608 logprobs"),
    ],
    ids=["chat", "responses", "messages", "batch", "embeddings", "audio", "rerank", "one prompt", "many prompts"],
)
def test_what_the_server_cannot_serve_is_a_400(client, path, body, cause):
    before = steady(client)
    response = httpx.post(base_url(client) + path, json={"model": "model", **body}, timeout=120)
    assert response.status_code == 400
    assert cause in response.text
    assert steady(client) == before


def test_a_cut_file_is_named(client, folder):
    """Last, since the server gives no answer after it."""
    (folder / "model.safetensors").write_bytes(b"")
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match=r"model\.safetensors was overwritten"):
            steady(client)
