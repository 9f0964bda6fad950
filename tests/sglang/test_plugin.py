import functools
import json
import os
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from atom_core.hosting import releases
from atom_sglang import installation, launch, plugin
from tests.support.models import outside, reference
from tests.support.models.checkpoints import prompt
from tests.support.processes import run_python
from tests.support.sglang.engines import engine


def test_disabled_plugin_leaves_sglang_untouched():
    script = """
import os, sys
os.environ.pop("SGLANG_EXTERNAL_MODEL_PACKAGE", None)
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import load_plugins

load_plugins()
assert not current_platform.is_out_of_tree()
assert "atom_sglang.patches" not in sys.modules and "SGLANG_EXTERNAL_MODEL_PACKAGE" not in os.environ
"""
    run_python(script, ATOM_DISABLE_SGLANG_PLUGIN="1")


def test_serving_after_the_vllm_plugin_was_discovered(tiny, tmp_path):
    """The scheduler forks from the process that looked at vLLM, and reports its own backbone."""
    (vllm_packages,) = Path(sys.prefix).with_name("vllm").glob("lib/*/site-packages")
    script = f"""
import site, sglang.srt.entrypoints.engine
site.addsitedir({str(vllm_packages)!r})
from vllm.platforms import current_platform
assert type(current_platform).__module__ == "atom_vllm.platform"

from sglang.srt.managers.scheduler import Scheduler
from atom_core import backbone
from tests.support.sglang.engines import engine, generate, tokens_of

Scheduler.handle_freeze_gc = lambda *_: print(backbone.current().host, file=open({str(tmp_path / "backbone")!r}, "w"))
with engine({str(tiny("llama"))!r}) as llm:
    llm.freeze_gc()
    print(tokens_of(generate(llm, [{prompt(9)}], 8)), flush=True)
"""
    assert json.loads(run_python(script).splitlines()[-1]) == reference.greedy(tiny("llama"), [prompt(9)], 8)
    assert (tmp_path / "backbone").read_text() == "sglang\n"


def test_a_release_that_is_too_old_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(releases, "version", lambda _: "0.5.1")
    assert plugin.platform.__wrapped__() is None
    assert "SGLang 0.5.1 is older than" in caplog.text
    (required,) = (one for one in map(Requirement, requires("atom-sglang")) if one.name == "sglang")
    assert str(required.specifier) == f">={releases.SGLANG.oldest}"


def test_a_failed_install_stops_the_start(tiny, monkeypatch):

    @functools.cache
    def fail():
        raise AttributeError("a target has moved")

    monkeypatch.setattr(installation, "install", fail)
    with pytest.raises(AttributeError, match="a target has moved"), engine(tiny("llama")):
        pass


def test_the_adapter_names_no_model():
    assert not outside.families_named_in(Path(plugin.__file__).parent)


def test_ranks_keep_to_loopback_with_no_variable_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with launch.meeting_locally():
        assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["SGLANG_HOST_IP"]) == ("lo", "127.0.0.1")
        assert os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith("file://")
    assert not os.environ
