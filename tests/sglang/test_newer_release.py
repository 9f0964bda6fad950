"""SGLang with its number raised and its code unchanged, or changed in one place."""

import sys
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.models import reference
from tests.support.models.checkpoints import prompt
from tests.support.processes import run_python, with_newer_release

WARNING = "is newer than"
_PRELUDE = """
import logging, pytest
from sglang.srt.plugins import load_plugins
from atom_core.errors import IncompatibleHostError, UnsupportedError
from tests.support.sglang.engines import engine, generate, tokens_of
"""


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return with_newer_release("sglang", tmp_path_factory.mktemp("newer"))


def test_it_serves_with_one_warning_and_refuses_what_is_subtly_wrong(tiny, newer, capfd):
    """All in one process, which imports SGLang once."""
    script = f"""{_PRELUDE}
import dataclasses
from unittest import mock
from atom_sglang.translation import attention, requests

model = {str(tiny("llama"))!r}
with engine(model, log_level="warning") as llm:
    assert tokens_of(generate(llm, [{prompt(9)}], 8)) == {reference.greedy(tiny("llama"), [prompt(9)], 8)}
    with pytest.raises(ValueError, match="releasing"):
        llm.release_memory_occupation()
    with pytest.raises(ValueError, match="beam search"):
        generate(llm, [[1]], 1, beam_width=2)
with pytest.raises(UnsupportedError, match="--training-free-loop"), engine(model, training_free_loop="{{}}"):
    pass

sampling, pages = requests._sampling, attention.AtomBackend.pages

def with_a_milder_penalty(*args):
    rules = sampling(*args)
    return dataclasses.replace(rules, repetition_penalty=rules.repetition_penalty**0.5)

def pages_of_the_first(backend, rows, lengths):
    return pages(backend, rows[:1].expand(len(rows)), lengths)

for broken, message in (
    (mock.patch.object(requests, "_sampling", with_a_milder_penalty), "repetition penalty"),
    (mock.patch.object(attention.AtomBackend, "pages", pages_of_the_first), "logprobs are off|check ended"),
):
    with broken, pytest.raises(IncompatibleHostError, match=message), engine(model, log_level="warning"):
        pass
"""
    pytest.importorskip("sglang.srt.sampling.penalties", reason="A newer release descends from the tested one.")
    run_python(script, **newer)
    assert capfd.readouterr().err.count(WARNING) == 1


@pytest.mark.slow
@pytest.mark.heavy
def test_other_layouts_and_tasks_pass_the_check(tiny, newer, capfd):
    cases = [
        (str(tiny("deepseek-v3")), {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}),
        (str(tiny("qwen3-next")), {"dtype": "bfloat16"}),
        (str(tiny("gpt-oss")), {"speculative_algorithm": "NGRAM", "dtype": "bfloat16"}),
        (str(tiny("llama")), {"is_embedding": True}),
    ]
    script = f"""{_PRELUDE}
for model, options in {cases}:
    with engine(model, log_level="warning", **options):
        pass
"""
    run_python(script, **newer)
    assert capfd.readouterr().err.count(WARNING) == len(cases)


@pytest.mark.slow
def test_a_missing_essential_patch_is_the_last_line(tiny, newer, tmp_path):
    script = """
from sglang.srt.managers.schedule_batch import Req
from sglang.cli.main import main

del Req.update_finish_state
main()
"""
    command = [
        Path(sys.executable),
        "-c",
        script,
        "serve",
        "--model-path",
        tiny("llama"),
        "--port",
        servers.free_port(),
    ]
    with servers.process(command, tmp_path / "log", **newer) as started:
        assert started.wait() == 1
    printed = (tmp_path / "log").read_text()
    assert "Req.update_finish_state is gone" in printed.splitlines()[-1]
    assert "Traceback" not in printed
