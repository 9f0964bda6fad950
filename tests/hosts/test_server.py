"""A real server, with no flag or variable of ATOM's, and the openai client."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks import fairness
from tests.support import servers
from tests.support.hosts import HOST, host, per_host
from tests.support.models import (
    checkpoints,
    gguf_files,
    reference,
)
from tests.support.models.checkpoints import prompt
from tests.support.models.faults import FAULTS
from tests.support.models.reference import REAL_MODEL
from tests.support.processes import with_newer_release

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
_FLAGS = per_host(
    vllm=[
        *("--kv-cache-memory-bytes", 256 << 20),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--reasoning-parser", "granite", "--structured-outputs-config.enable_in_reasoning=True"),
    ],
    sglang=["--max-total-tokens", 11650, "--tool-call-parser", "qwen"],
)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    with host.server(REAL_MODEL, *_FLAGS, log=log) as client:
        yield client


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(
        model=REAL_MODEL, messages=messages, **{"temperature": 0, "max_tokens": 24} | options
    )


def text(client, *arguments, **options):
    return chat(client, *arguments, **options).choices[0].message.content


def assert_fails_alone(client, options):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model=REAL_MODEL, **options)
    assert "Paris" in text(client)


@pytest.mark.only_on("sglang")
def test_a_prompt_beside_a_stream_goes_in_small_chunks(client, log):
    """The first test of this server, which has therefore timed no prompt yet."""
    before = len(log.read_text())
    fairness.race(client, REAL_MODEL, length=400)
    chunks = [int(size) for size in re.findall(r"#new-token: (\d+)", log.read_text()[before:])]
    assert 64 in chunks
    assert max(chunks) <= 4 * 64


def test_start_up_log(client, log):
    for line in ("ATOM is serving", "atom_core.models.llama.Llama", "ATOM kernels: cpu (", "ATOM cache: 0.25 GiB"):
        assert line in log.read_text()


def test_nothing_listens_beyond_its_host(client):
    assert not servers.beyond_loopback(servers.members(client.process))


def test_chat_and_streaming(client):
    assert "Paris" in text(client)
    story = [{"role": "user", "content": "Tell a long story."}]  # longer than a few bursts
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(client, story, max_tokens=100, stream=True)]
    assert len(pieces) > 3
    assert "".join(pieces) == text(client, story, max_tokens=100)


def test_seeded_sampling(client):
    story = [{"role": "user", "content": "Invent a story."}]
    first, again, other = (text(client, story, temperature=1, top_p=0.95, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_logprobs(client):
    for entry in chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(top) == 3
        assert entry.logprob == max(top) <= 0


def test_json_schema(client):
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


def test_concurrent_requests_get_their_own_answers(client):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Germany": "Berlin"}
    with ThreadPoolExecutor(15) as pool:
        questions = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in capitals] * 3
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
def test_a_bad_request_fails_alone(client, options):
    assert_fails_alone(client, options)


@pytest.mark.only_on("vllm")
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
    assert_fails_alone(client, options)


def test_tools_are_taken_once_there_is_a_parser(client):
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    assert "Paris" in text(client, tools=[tool])


@pytest.mark.only_on("vllm")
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


@pytest.mark.only_on("sglang")
def test_server_info(client):
    with urllib.request.urlopen(str(client.base_url).replace("/v1/", "/server_info")) as response:
        assert json.load(response)["attention_backend"] == "atom"


@pytest.mark.slow_on("vllm")
def test_a_broken_checkpoint_gets_the_cores_words_and_leaves_no_process(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    damage, message = FAULTS["missing tensor"]
    damage(folder)
    command = host.serve_command(folder, "--skip-tokenizer-init", "--host", "127.0.0.1", "--port", servers.free_port())
    with servers.process(command, tmp_path / "log") as started:
        assert started.wait() != 0
        servers.wait_until(lambda: not servers.members(started), 5)
    printed = (tmp_path / "log").read_text()
    assert message in printed.splitlines()[-1]
    assert "Traceback" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ()),
        pytest.param(
            "qwen3-moe", ("-dp", 2, "--enable-expert-parallel"), marks=[pytest.mark.heavy, pytest.mark.only_on("vllm")]
        ),
    ],
    ids=["one rank", "DP 2"],
)
def test_a_newer_release_is_checked_and_serves_with_one_warning(tiny, tmp_path, name, flags):
    log = tmp_path / "log"
    newer = with_newer_release(HOST, tmp_path / "site")
    with host.server(tiny(name), *host.TINY_FLAGS, *flags, log=log, **newer) as client:
        assert [host.complete(client, prompt(20), 8)] == reference.greedy(tiny(name), [prompt(20)], 8)
    assert log.read_text().count("is newer than") == log.read_text().count("9.0.0 is newer than") == 1


_UNRULY_TEMPLATE = """
{%- if messages[-1].content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- elif messages[-1].content == 'grow' %}{{ 'x' * 10**10 }}{{ 9 ** (9 ** 9) }}
{%- endif %}"""


def save_with_unruly_template(folder):
    """Its template has no BOS, and explodes for some chats. Returns the file."""
    metadata, tensors, _ = gguf_files.contents("llama", ["Q8_0"], num_hidden_layers=1)
    keys = {
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": _UNRULY_TEMPLATE + gguf_files.TEMPLATE,
    }
    return gguf_files.write(folder / "model.gguf", metadata | keys, tensors)


@pytest.mark.slow
def test_a_gguf_files_template_gets_its_bos_and_is_bounded(tmp_path):
    def ask(content):
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="model", messages=messages, max_tokens=1, timeout=120)

    cache = per_host(vllm=("--kv-cache-memory-bytes", 64 << 20), sglang=("--max-total-tokens", 2048))
    flags = (save_with_unruly_template(tmp_path), "--served-model-name", "model", *cache)
    with host.server(*flags, log=tmp_path / "log", XDG_CACHE_HOME=str(tmp_path)) as client:
        for content in ("loop", "grow"):
            with pytest.raises(openai.BadRequestError, match="ATOM stopped the chat template"):
                ask(content)
        expected = gguf_files.tokenizer().encode("<|endoftext|><|im_start|>the light<|im_end|><|im_start|>")
        assert ask("the light").usage.prompt_tokens == len(expected.ids)
