"""On a release that ATOM is not tested with, it checks the host at start, and then warns once or refuses."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from atom_core.errors import IncompatibleHostError
from atom_core.hosting import releases
from atom_vllm.log import logger
from tests.support import servers
from tests.support.models import checkpoints, pooling, reference
from tests.support.processes import with_newer_release
from tests.support.vllm.engines import SERVER_FLAGS, engine, generate, tokens_of

IDS = checkpoints.prompt(20)
WARNING = "vLLM 9.0.0 is newer than"


@pytest.fixture
def warnings(monkeypatch):
    """Raises vLLM's number, and collects what ATOM warns of."""
    monkeypatch.setattr(releases, "version", lambda _: "9.0.0")
    messages = []
    monkeypatch.setattr(logger, "warning", lambda message, *values: messages.append(message % values))
    return messages


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"logprobs_mode": "processed_logits"}),
        ("qwen3-next", {"dtype": "bfloat16", "speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        pytest.param("deepseek-v3", {"dtype": "bfloat16", "max_num_seqs": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3-moe", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3-moe", {"tensor_parallel_size": 2, "dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("deepseek-v3", {"prefill_context_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_it_serves_with_one_warning(tiny, warnings, name, options):
    with engine(tiny(name), skip_tokenizer_init=True, **options) as llm:
        (tokens,) = tokens_of(generate(llm, [IDS], temperature=0, max_tokens=8))
    (warning,) = warnings
    assert WARNING in warning
    if "dtype" not in options:
        assert [tokens] == reference.greedy(tiny(name), [IDS], 8)


def shared_pages(request):
    request.pages = [[1] * len(pages) for pages in request.pages]


def a_warmer_draw(request):
    request.sampling = replace(request.sampling, temperature=request.sampling.temperature * 1.15)


def a_milder_penalty(request):
    request.sampling = replace(request.sampling, frequency_penalty=request.sampling.frequency_penalty * 0.85)


def other_prompt_tokens(request):
    request.token_ids[: request.length] = np.roll(request.token_ids[: request.length], 1)


def no_count_of_tokens(request):
    """The request then never reaches its newest token."""
    request.length += 1
    request.max_length += 1


def misread(monkeypatch, fault):
    """As if a field of vLLM's requests had changed its meaning."""
    from atom_vllm.translation.requests import Translator

    translate = Translator.request

    def translate_wrongly(*arguments):
        fault(request := translate(*arguments))
        return request

    monkeypatch.setattr(Translator, "request", translate_wrongly)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (shared_pages, "logprobs are off"),
        (a_warmer_draw, "it chose token"),
        (a_milder_penalty, "frequency and presence penalties"),
        (other_prompt_tokens, "logprobs are off"),
        (no_count_of_tokens, "It raised"),
    ],
)
def test_a_request_that_is_subtly_misread_stops_the_start(tiny, warnings, monkeypatch, fault, finding, dtype):
    from vllm.distributed import cleanup_dist_env_and_memory

    misread(monkeypatch, fault)
    refused = pytest.raises(IncompatibleHostError, match=rf"vLLM 9\.0\.0 failed the check at start.*{finding}")
    with refused, engine(tiny("llama"), skip_tokenizer_init=True, dtype=dtype):
        pass
    cleanup_dist_env_and_memory()
    assert not warnings


def test_a_refusal_in_the_engines_process_is_the_last_line_of_vllm_serve(tiny, tmp_path):
    newer = with_newer_release("vllm", tmp_path / "site")
    (tmp_path / "site/sitecustomize.py").write_text(
        "from atom_core.decoding import prompt_logprobs\n"
        "right = prompt_logprobs.joined\n"
        "prompt_logprobs.joined = lambda pieces: (rows := right(pieces))._replace(values=rows.values.roll(1))\n"
    )
    command = [Path(sys.executable).with_name("vllm"), "serve", tiny("llama"), *SERVER_FLAGS]
    command += ["--host", "127.0.0.1", "--port", servers.free_port()]
    with servers.process(command, tmp_path / "log", **newer) as server:
        assert server.wait(timeout=400) == 1
    log = (tmp_path / "log").read_text()
    assert "vLLM 9.0.0 failed the check at start. Its logprobs are off" in log.splitlines()[-1]
    assert "Traceback" not in log


@pytest.mark.parametrize("name", ["bert", pytest.param("bert-classifier", marks=pytest.mark.slow)])
def test_a_model_that_pools_is_checked_too(tmp_path, warnings, monkeypatch, name):
    from vllm.distributed import cleanup_dist_env_and_memory

    folder = pooling.save(name, tmp_path)
    with engine(folder, max_model_len=32):
        assert len(warnings) == 1

    misread(monkeypatch, lambda request: setattr(request, "token_types", torch.ones(request.length, dtype=torch.int64)))
    refused = pytest.raises(IncompatibleHostError, match="Its results are off")
    with refused, engine(folder, max_model_len=32):
        pass
    cleanup_dist_env_and_memory()
