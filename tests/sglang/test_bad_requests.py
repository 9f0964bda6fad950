"""One real server, with a tiny float32 model behind a real tokenizer, and requests that try to end it."""

import dataclasses
import io
import json
import math
import os
import wave

import pytest
import requests

from atom_core.runtime.sampling import ALL_BANNED
from atom_sglang.guards.routes import NO_PARSER
from tests.support import fuzzing, servers
from tests.support.fuzzing import Route, send
from tests.support.models import checkpoints, reference
from tests.support.sglang import request_fields
from tests.support.sglang.request_fields import CHAT, COMPLETIONS, GENERATE, ROUTES

VOCABULARY = 49152
ADMIN_KEY = "tests"
NEIGHBOUR = Route(
    "/generate",
    {"input_ids": checkpoints.prompt(20), "sampling_params": {"temperature": 0, "max_new_tokens": 30}},
    {},
)
REFUSED_CONTROLS = {
    "/release_memory_occupation": {},
    "/resume_memory_occupation": {},
    "/update_weights_from_disk": {"model_path": "elsewhere", "abort_all_requests": True},
    "/update_weights_from_tensor": {"serialized_named_tensors": []},
    "/update_weights_from_distributed": {"names": [], "dtypes": [], "shapes": []},
    "/update_weights_from_ipc": {"zmq_handles": {}},
    "/begin_weight_update": {},
    "/end_weight_update": {},
    "/destroy_weights_update_group": {},
    "/get_weights_by_name": {"name": "lm_head.weight"},
    "/weights_checker": {"action": "reset_tensors"},
    "/load_lora_adapter": {"lora_name": "a", "lora_path": "elsewhere"},
    "/unload_lora_adapter": {"lora_name": "a"},
    "/start_expert_distribution_record": {},
    "/stop_expert_distribution_record": {},
    "/dump_expert_distribution_record": {},
    "/hicache/storage-backend/clear": {},
    "/encode": {"text": "a"},
    "/classify": {"text": "a"},
    "/v1/embeddings": {"model": "tiny", "input": "a"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    checkpoints.random_model("llama", vocab_size=VOCABULARY, eos_token_id=2).save_pretrained(folder)
    reference.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def url(folder, tmp_path_factory):
    logs = tmp_path_factory.mktemp("server")
    flags = ["--model-path", folder, "--served-model-name", "tiny", "--dtype", "float32", "--context-length", 256]
    flags += ["--max-total-tokens", 4096, "--chunked-prefill-size", 32]
    flags += ["--enable-metrics", "--enable-return-hidden-states", "--admin-api-key", ADMIN_KEY]
    with servers.server("sglang", *flags, log=logs / "log", ready="ready to roll") as client:
        yield str(client.base_url).removesuffix("/v1/")


@pytest.fixture(scope="module")
def expected(folder):
    (tokens,) = reference.greedy(folder, [NEIGHBOUR.body["input_ids"]], 30)
    return tokens


@pytest.fixture(scope="module")
def open_session(url):
    reply = post(url, "/open_session", {"session_id": request_fields.SESSION, "capacity_of_str_len": 100})
    assert reply.status_code == 200


def post(url, path, body):
    """As the server's administrator."""
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
    return requests.post(url + path, json.dumps(body), headers=headers, timeout=60)


def neighbour(url, **changes):
    reply = send(url, NEIGHBOUR, changes)
    assert reply.status == 200, str(reply)
    return json.loads(reply.text)["output_ids"]


def long_stream(url, rid):
    """The lines of a request that has begun to answer, and has long to go."""
    sampling = {"temperature": 0, "max_new_tokens": 200, "ignore_eos": True}
    body = NEIGHBOUR.body | {"rid": rid, "stream": True, "sampling_params": sampling}
    lines = requests.post(f"{url}/generate", json=body, stream=True, timeout=60).iter_lines()
    next(lines)
    return lines


def last_output(lines):
    *_, last = (line for line in lines if line.startswith(b"data: {"))
    return json.loads(last.removeprefix(b"data: "))


@pytest.mark.every_version
def test_the_table_has_every_field():
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    native = {field.name for field in dataclasses.fields(GenerateReqInput)}
    native |= {f"sampling_params.{name}" for name in SamplingParams.__struct_fields__}
    assert native - set(GENERATE.fields) == set()
    assert set(CompletionRequest.model_fields) - set(COMPLETIONS.fields) == set()
    assert set(ChatCompletionRequest.model_fields) - set(CHAT.fields) == set()


@pytest.mark.parametrize(
    ("values_per_field", "combinations"), [(2, 100), pytest.param(None, 1000, marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("open_session")
def test_extreme_values_in_every_field(url, expected, values_per_field, combinations):
    assert neighbour(url) == expected
    fuzzing.assert_survives(
        url, ROUTES, lambda: neighbour(url), values_per_field=values_per_field, combinations=combinations
    )


@pytest.mark.parametrize(
    ("route", "changes", "cause"),
    [
        (GENERATE, {"text": ""}, "empty prompt"),
        (COMPLETIONS, {"prompt": ["Hello", ""]}, "empty prompt"),
        (COMPLETIONS, {"top_k": 2**31}, "top_k"),
        (GENERATE, {"logprob_start_len": -5}, "logprob_start_len"),
        (GENERATE, {"sampling_params.n": 2**31}, "for n"),
        (GENERATE, {"sampling_params.stop_regex": "(?<=a+)b"}, "stop_regex"),
        (GENERATE, {"sampling_params.stop_regex": "(.+)+x"}, "backtrack"),
        (GENERATE, {"sampling_params.json_schema": "[" * 129 + "]" * 129}, "nest"),
        (GENERATE, {"sampling_params.beam_width": 2}, "beam search"),
        (GENERATE, {"top_logprobs_num": VOCABULARY, "sampling_params.max_new_tokens": 200}, "logprobs"),
        (COMPLETIONS, {"prompt": ["a"] * 30, "logprobs": 20, "max_tokens": 200, "n": 100}, "logprobs for a request"),
        (GENERATE, {"return_hidden_states": True, "text": "a " * 99, "sampling_params.n": 4000}, "hidden state"),
        (GENERATE, {"return_hidden_states": True, "sampling_params.max_new_tokens": 0}, "max_new_tokens=1"),
        (GENERATE, {"text": ["a"] * 4096, "sampling_params.n": 4096}, "sequences"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (CHAT, {"functions": [{"name": "a"}]}, "functions"),
        (request_fields.OLLAMA, {"images": ["a"]}, "images"),
        (request_fields.OLLAMA, {"options.mirostat": 1}, "mirostat"),
        (request_fields.OLLAMA, {"options.top_k": 2**31, "stream": True}, "top_k"),
        (GENERATE, {"custom_labels": {"a": "b"}}, "metric label"),
        (GENERATE, {"image_data": request_fields.IMAGE}, "without images"),
        (CHAT, {"lora_path": "adapter"}, "LoRA"),
        (CHAT, {"model": "tiny:adapter", "stream": True}, "LoRA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_atom_and_the_cause(url, expected, route, changes, cause):
    reply = send(url, route, changes)
    assert reply.status == 400
    assert "ATOM" in reply.text
    assert cause in reply.text
    assert neighbour(url) == expected


_FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
_CHAT_WITH_TOOLS = CHAT.body | {"tools": [{"type": "function", "function": _FUNCTION}]}
WITH_TOOLS = {
    "/v1/chat/completions": _CHAT_WITH_TOOLS,
    "/invocations": _CHAT_WITH_TOOLS,
    "/api/chat": _CHAT_WITH_TOOLS | {"logprobs": False},
    "/v1/responses": request_fields.RESPONSES.body | {"tools": [{"type": "function", **_FUNCTION}]},
    "/v1/messages": request_fields.MESSAGES.body | {"tools": [{"name": "a", "input_schema": {"type": "object"}}]},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", WITH_TOOLS)
def test_tools_without_a_parser_are_refused_alike(url, path, stream):
    reply = post(url, path, WITH_TOOLS[path] | {"stream": stream})
    assert reply.status_code == 400
    assert NO_PARSER in reply.text


def test_tools_that_may_not_be_called_need_no_parser(url):
    for path, choice in (
        ("/v1/chat/completions", "none"),
        ("/v1/responses", "none"),
        ("/v1/messages", {"type": "none"}),
    ):
        assert post(url, path, WITH_TOOLS[path] | {"tool_choice": choice}).status_code == 200, path


def test_routes_for_other_kinds_of_model_are_refused(url):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(3200))
    for stream in (False, True):
        files = {"file": ("a.wav", sound.getvalue())}
        reply = requests.post(f"{url}/v1/audio/transcriptions", {"stream": stream}, files=files, timeout=60)
        assert reply.status_code == 400, reply.text
    assert post(url, "/v1/rerank", {"query": "a", "documents": ["b"]}).status_code == 400
    assert post(url, "/v1/classify", {"model": "tiny", "input": "a"}).status_code == 400


def test_ollama_honours_its_fields_and_streams_the_whole_text(url):
    def texts(**changes):
        lines = post(url, "/api/generate", request_fields.OLLAMA.body | changes).text.splitlines()
        return "".join(json.loads(line)["response"] for line in lines)

    sampling = {"temperature": 1, "sampling_seed": 5, "repetition_penalty": 0.5, "max_new_tokens": 9}
    native = post(url, "/generate", {"text": "Hi", "sampling_params": sampling}).json()["text"]
    options = {"temperature": 1, "seed": 5, "repeat_penalty": 0.5, "num_predict": 9}
    assert texts(options=options) == texts(options=options, stream=True) == native
    assert json.loads(texts(format={"enum": ["yes"]}, options={"num_predict": 40})) == "yes"


def test_an_answer_of_one_token_has_its_hidden_state(url):
    (choice,) = post(url, COMPLETIONS.path, COMPLETIONS.body | {"max_tokens": 1, "return_hidden_states": True}).json()[
        "choices"
    ]
    body = {"text": COMPLETIONS.body["prompt"], "sampling_params": {"max_new_tokens": 1}, "return_hidden_states": True}
    (of_prompt,) = post(url, "/generate", body).json()["meta_info"]["hidden_states"]
    assert choice["hidden_states"] == pytest.approx(of_prompt[-1], abs=1e-4)


def test_controls_that_atom_lacks_are_refused_during_a_request(url, expected):
    assert post(url, "/slow_down", {"forward_sleep_time": 0.05}).status_code == 200
    running = long_stream(url, "running")
    replies = [post(url, path, body) for path, body in REFUSED_CONTROLS.items()]
    assert post(url, "/slow_down", {"forward_sleep_time": None}).status_code == 200
    for reply in replies:
        assert reply.status_code == 400, reply.url
        assert "ATOM does not support" in reply.text, reply.url
    assert last_output(running)["output_ids"][:30] == expected


def test_extreme_values_in_the_other_controls(url, expected, tmp_path):
    (tmp_path / "file").touch()
    refused = [
        ("/slow_down", {"forward_sleep_time": math.inf}),
        ("/slow_down", {"forward_sleep_time": math.nan}),
        ("/start_profile", {"output_dir": str(tmp_path / "file" / "folder")}),
        ("/start_profile", {"output_dir": str(tmp_path), "profile_by_stage": True}),
        ("/start_profile", {"output_dir": str(tmp_path), "profile_id": "a/b"}),
        ("/start_profile", {"output_dir": str(tmp_path), "activities": ["RPD"]}),
        ("/stop_profile", {}),
        ("/configure_logging", {"log_level": "loud"}),
        ("/configure_logging", {"log_requests": True, "log_requests_level": 9}),
        ("/set_internal_state", {"server_args": {"pp_max_micro_batch_size": math.nan}}),
        ("/set_internal_state", {"server_args": {"pp_max_micro_batch_size": 1.5}}),
        ("/update_weight_version", {"new_version": "\ud800"}),
        ("/open_session", {"capacity_of_str_len": 1, "session_id": "\ud800"}),
    ]
    answered = [
        ("/start_profile", {"output_dir": str(tmp_path), "with_stack": False}),
        ("/stop_profile", {}),
        ("/set_internal_state", {"server_args": {"unknown": 1}}),
        ("/close_session", {"session_id": "unknown"}),
        ("/abort_request", {"rid": "unknown"}),
        ("/continue_generation", {}),
        ("/flush_cache?timeout=10", {}),
    ]
    for status, calls in ((400, refused), (200, answered)):
        for path, body in calls:
            reply = post(url, path, body)
            assert reply.status_code == status, f"{path} {body!a} {reply.text}"
    assert list(tmp_path.glob("*.trace.json.gz"))
    assert neighbour(url) == expected


def test_every_route_takes_an_empty_body(url, expected):
    from sglang.srt.entrypoints.http_server import app

    paths = {route.path for route in app.routes if "POST" in getattr(route, "methods", ())}
    assert paths > set(REFUSED_CONTROLS)
    # These two would act on the requests that follow.
    for path in sorted(paths - {"/pause_generation", "/start_profile"}):
        assert post(url, path, {}).status_code < 500, path
    assert neighbour(url) == expected


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_paused_request_goes_on_unchanged(url, expected, mode):
    running = long_stream(url, mode)
    assert post(url, "/pause_generation", {"mode": mode}).status_code == 200
    assert post(url, "/flush_cache", {}).status_code in (200, 400)
    assert post(url, "/continue_generation", {}).status_code == 200
    assert last_output(running)["output_ids"][:30] == expected


def test_an_abort_spares_a_request_whose_id_starts_alike(url):
    assert post(url, "/slow_down", {"forward_sleep_time": 0.05}).status_code == 200
    aborted = long_stream(url, "1")
    spared = long_stream(url, "10")
    assert post(url, "/abort_request", {"rid": "1"}).status_code == 200
    assert last_output(aborted)["meta_info"]["finish_reason"]["type"] == "abort"
    assert post(url, "/slow_down", {"forward_sleep_time": None}).status_code == 200
    assert len(last_output(spared)["output_ids"]) == 200


def test_a_session_goes_on_and_may_be_replaced(url, expected):
    assert post(url, "/open_session", {"session_id": "talk", "capacity_of_str_len": 100}).status_code == 200
    start = {"rid": "start", "sampling_params.max_new_tokens": 10, "session_params": {"id": "talk"}}
    assert neighbour(url, **start) == expected[:10]
    more = {"input_ids": expected[10:11], "sampling_params.max_new_tokens": 5}
    assert neighbour(url, **more, session_params={"id": "talk", "rid": "start"}) == expected[11:16]
    # SGLang 0.5.23 raises over this in its scheduler.
    assert send(url, NEIGHBOUR, {"session_params": {"id": "talk", "replace": True}}).status in (200, 400)
    assert neighbour(url) == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("route", [GENERATE, COMPLETIONS, CHAT], ids=lambda route: route.path)
def test_a_request_that_bans_every_token_fails(url, route, temperature, stream):
    # After its one word, the grammar allows only the end, which `min_tokens` bans.
    sampling = {"regex": "a", "temperature": temperature}
    if route is GENERATE:
        sampling = {"sampling_params": sampling | {"min_new_tokens": 9, "max_new_tokens": 9}}
    else:
        sampling |= {"min_tokens": 9, "max_tokens": 9}
    reply = send(url, route, sampling | {"stream": stream})
    assert reply.status == 400
    assert ALL_BANNED in reply.text


def test_an_overwritten_weight_file_is_named(url, folder, expected):
    """This spoils the server, so it comes last."""
    assert neighbour(url) == expected
    os.truncate(folder / "model.safetensors", 1000)
    for route in (GENERATE, COMPLETIONS, CHAT):
        plain = send(url, route, {})
        assert plain.status == 500
        assert "model.safetensors" in plain.text
        streamed = send(url, route, {"stream": True})
        assert streamed.status >= 400
        assert "model.safetensors" in streamed.text
