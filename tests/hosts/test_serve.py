"""`atom serve`, with the host that is installed."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from atom_core import machine
from atom_core.cli import serve
from atom_core.hosting.command import Command
from tests.support import servers
from tests.support.cli import run
from tests.support.hosts import per_host
from tests.support.models import letters

ATOM = Path(sys.executable).with_name("atom")
CACHE_BYTES = 2 << 30


def options_of(folder):
    words = shlex.split(run("inspect", folder, "--json")["command"])
    return dict(zip(words, [*words[1:], None], strict=True))


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny("llama"), tmp_path / "small-model"))


def test_the_users_flags_replace_the_defaults_and_keys_are_not_printed():
    command = Command(["host"], {"--served-name": ["a", "b"], "--port": [1], "--switch": []})
    given = ["--served_name=c", "--api-key", "secret", "other", "--hf-token=secret", "--max-tokens", "5"]
    assert command.words(given) == ["host", "--port", "1", "--switch", *given]
    assert command.line(given).endswith("--api-key HIDDEN HIDDEN --hf-token=HIDDEN --max-tokens 5")


def test_a_context_is_shortened_only_if_it_does_not_fit(folder):
    flag = per_host(vllm="--max-model-len", sglang="--context-length")
    options = options_of(folder)
    assert flag not in options
    assert (options["--host"], options["--served-model-name"]) == ("127.0.0.1", "small-model")
    edit(folder / "config.json", max_position_embeddings=2**31 - 1)
    per_token = run("inspect", folder, "--json")["per_rank"][0]["cache_bytes_per_token"]
    assert 0 < int(options_of(folder)[flag]) * per_token < machine.usable_memory().total


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("<tool_call><function=f><parameter=p>", "qwen3_coder", None),
        ("<tool_call> enable_thinking", "hermes", "auto"),
        ("{{ messages }}", None, None),
    ],
)
def test_the_parser_follows_the_template(folder, template, tools, reasoning):
    (folder / "chat_template.jinja").write_text(template)
    options = options_of(folder)
    assert options.get("--tool-call-parser") == per_host(vllm=tools, sglang=tools and "auto")
    assert options.get("--reasoning-parser") == per_host(vllm=None, sglang=reasoning)


@pytest.mark.parametrize("flags", [[], ["--revision", "main"]])
def test_a_pipeline_needs_omni_whatever_the_flags(tmp_path, flags):
    (tmp_path / "model_index.json").write_text("{}")
    done = subprocess.run([ATOM, "serve", tmp_path, *flags], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Install atom-omni" in done.stderr


@pytest.mark.parametrize(
    ("flags", "variables", "is_quiet"),
    [
        (["--max-logprobs", "5"], {}, True),
        (["--enable-log-requests"], {}, False),
        ([], {"VLLM_LOGGING_CONFIG_PATH": "logging.json"}, False),
    ],
)
def test_a_user_who_chooses_logging_gets_the_hosts_own(folder, monkeypatch, flags, variables, is_quiet):
    monkeypatch.setattr(os, "environ", {"HOME": os.environ["HOME"], **variables})
    monkeypatch.setattr(sys, "argv", ["atom"])
    serve.prepare(str(folder), flags)
    assert ("ATOM_LOG_LEVEL" in os.environ) == is_quiet
    assert ("VLLM_LOGGING_LEVEL" in os.environ or "--log-level" in sys.argv) == is_quiet


@pytest.mark.every_version
def test_it_becomes_a_small_and_quiet_host_whose_requests_outlast_sigterm(tiny, tmp_path):
    model = letters.with_tokenizer(tiny("llama"), tmp_path)
    (model / "chat_template.jinja").write_text("{# <tool_call> #}{{ messages[0]['content'] }}")
    port = servers.free_port()
    log = tmp_path / "log"
    per_token = run("inspect", model, "--json")["per_rank"][0]["cache_bytes_per_token"]
    cache = per_host(
        vllm=["--kv-cache-memory-bytes", CACHE_BYTES], sglang=["--max-total-tokens", CACHE_BYTES // per_token]
    )
    metrics = per_host(vllm=[], sglang=["--enable-metrics"])
    with servers.process([ATOM, "serve", model, "--port", port, *cache, *metrics], log) as started:
        ready = f"ATOM listens at http://127.0.0.1:{port}"
        servers.wait_until(lambda: ready in log.read_text() or started.poll() is not None, 500)
        assert started.poll() is None, log.read_text()
        assert not servers.beyond_loopback(servers.members(started))
        if per_host(vllm=True, sglang=False):  # SGLang's other processes die with the first, and so free its port
            others = [member for member in servers.members(started) if member.pid != started.pid]
            assert port not in [one.laddr.port for member in others for one in member.net_connections()]
        assert "ATOM kernels: cpu" in log.read_text()
        assert len(log.read_text().splitlines()) < 30
        held = [member.memory_full_info() for member in servers.members(started)]
        assert max(memory.uss for memory in held) < CACHE_BYTES
        # Forked processes share the imports, so all that they hold for themselves is less than one of them holds.
        assert sum(memory.uss for memory in held) < max(memory.rss for memory in held)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        assert client.models.list().data[0].id == model.name
        options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model=model.name, prompt="abc", max_tokens=200, stream=True, **options)
        next(stream)
        of_scheduler = per_host(vllm="vllm:num_requests_running", sglang="sglang:num_running_reqs")
        assert of_scheduler in httpx.get(f"http://127.0.0.1:{port}/metrics", follow_redirects=True).text
        started.terminate()
        assert list(stream)[-1].usage.completion_tokens == 200
        assert started.wait(120) == 0
