import logging
import re
from importlib.metadata import requires
from pathlib import Path

import pytest

from atom_core.hosting import patching, releases
from atom_vllm import plugin
from tests.support.models import outside
from tests.support.processes import run_python

pytestmark = pytest.mark.every_version


@pytest.fixture
def probe_again():
    from vllm.platforms import current_platform

    assert current_platform.is_out_of_tree()
    plugin.platform.cache_clear()
    yield plugin.platform
    plugin.platform.cache_clear()


def test_discovery_and_registration_select_and_load_nothing():
    run_python("""
import sys
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from atom_core import backbone

assert type(current_platform).__name__ == "AtomCpuPlatform"
load_general_plugins()
assert backbone.current().host == "standalone"
assert not {"atom_vllm.translation.model", "atom_vllm.worker"} & set(sys.modules)
assert {name.split(".")[2] for name in sys.modules if name.startswith("atom_core.models.")} <= {"base"}
""")


def test_disabled_plugin_leaves_vllm_untouched():
    script = """
import sys, vllm.config.model
from vllm import ModelRegistry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

load_general_plugins()
assert current_platform.is_unspecified()
assert ModelRegistry.models["LlamaForCausalLM"].module_name.startswith("vllm.")
assert "atom_vllm.patches" not in sys.modules
"""
    run_python(script, ATOM_DISABLE_VLLM_PLUGIN="1")


def test_registering_again_replaces_whatever_vllm_had_cached(tiny):
    from vllm import ModelRegistry
    from vllm.config import ModelConfig
    from vllm.model_executor.model_loader.utils import get_model_architecture

    from atom_vllm.translation.model import AtomModel

    plugin.register()
    config = ModelConfig(str(tiny("qwen3")), skip_tokenizer_init=True)
    stand_in = type("Earlier", (AtomModel,), {"supports_pp": True, "make_empty_intermediate_tensors": lambda: None})
    ModelRegistry.register_model("Qwen3ForCausalLM", stand_in)
    assert get_model_architecture(config)[0] is stand_in
    assert ModelRegistry.inspect_model_cls(config.architectures, config)[0].architecture == "Earlier"

    for _ in range(2):
        plugin.register()
        assert get_model_architecture(config)[0] is AtomModel
        for name in ("Qwen3ForCausalLM", "DeepseekV4ForCausalLM"):
            assert ModelRegistry.inspect_model_cls([name], config)[0].architecture == "AtomModel"


def test_an_accelerator_is_left_to_vllm(probe_again, monkeypatch):
    from vllm.platforms import builtin_platform_plugins

    monkeypatch.setitem(builtin_platform_plugins, "cuda", lambda: "vllm.platforms.cuda.CudaPlatform")
    assert probe_again() is None


def test_another_platform_plugin_is_left_alone(probe_again, monkeypatch, tmp_path):
    (tmp_path / "toy_npu.py").write_text("def platform(): return 'toy_npu.Platform'\n")
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nnpu = toy_npu:platform\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert probe_again() is None


def test_a_release_that_is_too_old(probe_again, monkeypatch):
    import vllm.platforms
    from vllm.platforms.interface import UnspecifiedPlatform

    monkeypatch.setattr(releases, "version", lambda _: "0.29.1")
    assert probe_again() is None
    monkeypatch.setattr(vllm.platforms, "_current_platform", UnspecifiedPlatform())
    with pytest.raises(RuntimeError, match=r"vLLM 0\.29\.1 is older than 0\.30\.0"):
        plugin.register()


def test_the_declared_and_the_locked_releases_are_the_tested_ones():
    assert f"vllm>={releases.VLLM.oldest}" in requires("atom-vllm")
    locked = re.findall(r'"vllm==(.*?)"', Path("pyproject.toml").read_text())
    assert set(locked) == {releases.VLLM.oldest, releases.VLLM.tested}


def test_the_adapter_names_no_model():
    assert not outside.families_named_in(Path(plugin.__file__).parent)


def test_no_courtesy_is_missing_in_a_tested_release(caplog):
    from atom_vllm import patches, worker  # noqa: F401

    courtesies = [patch for patch in [*patches.on_cpu(), *patches.for_command()] if not patch.essential]
    patching.apply(courtesies, logging.root)
    assert courtesies
    assert not caplog.messages


def test_few_patches_remain_on_a_cpu():
    from atom_vllm import patches

    targets = {patch.target for patch in patches.on_cpu()}
    # vLLM 0.30 needs two more to keep its V2 runner.
    assert len({target for target in targets if not target.startswith("vllm.config.vllm:")}) <= 25
    assert not [target for target in targets if target.startswith("vllm.v1.worker.gpu")]
    further = [patch for patch in patches.for_command() if patch.target not in targets]
    assert len(further) <= 4
    assert not any(patch.essential for patch in further)


def test_each_subclass_in_a_registry_overrides_what_vllm_has():
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector
    from vllm.renderers.hf import HfRenderer
    from vllm.renderers.registry import RENDERER_REGISTRY

    plugin.register()
    renderer = RENDERER_REGISTRY.load_renderer_cls("hf")
    for name in ("render_cmpl", "render_chat", "_process_embeds", "_process_multimodal"):
        assert getattr(renderer, name) is not getattr(HfRenderer, name)
    assert MEDIA_CONNECTOR_REGISTRY.name2class["http"]._load_data_url is not MediaConnector._load_data_url
