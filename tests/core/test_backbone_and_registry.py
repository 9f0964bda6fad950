import subprocess
import sys

import pytest

from atom_core import Runner, backbone, registry
from atom_core.backbone import Backbone
from atom_core.settings import Settings
from atom_core.standalone.rehearsal import rehearse
from tests.support.models import checkpoints


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch):
    monkeypatch.setattr(backbone, "_selected", None)
    registry.architectures.cache_clear()
    yield
    registry.architectures.cache_clear()


def test_importing_and_listing_load_neither_torch_nor_a_host():
    script = """
import sys, atom_core.backbone, atom_core.registry
assert "LlamaForCausalLM" in atom_core.registry.architectures()
assert not [name for name in sys.modules if name.startswith(("torch", "vllm", "sglang", "atom_core.models"))]

import importlib, pkgutil, torch
gpu_kernels = ["atom_core.kernels." + name for name in ("triton", "aiter", "nvidia", "checked")]
on_demand = ("atom_core.cli", "atom_core.verification", "atom_core.hosting.config_classes", *gpu_kernels)

def import_under(package, but):
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        if "libatom" not in module.name and module.name not in but:
            imported = importlib.import_module(module.name)
            if module.ispkg:
                import_under(imported, but)

import_under(atom_core, but=on_demand)
assert not {"triton", "transformers"} & set(sys.modules)
import_under(atom_core, but=())
assert not {"vllm", "sglang", "vllm_omni", "aiter"} & set(sys.modules)
assert not torch.cuda.is_initialized()
assert "libatom" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_selection(tiny):
    Runner(tiny("llama"))
    assert backbone.current().host == "standalone"
    for host in ("vllm", "vllm", "omni"):
        backbone.select(Backbone(host))
        assert backbone.current().host == host
    with pytest.raises(RuntimeError, match=r"sglang backbone.*driven by omni"):
        backbone.select(Backbone("sglang"))
    assert backbone.current().host == "omni"


def install_row(tmp_path, monkeypatch, name):
    module = f"toy_{name}"
    row = f'Architecture("{name}", "atom_core.models.mistral:Mistral")'
    (tmp_path / f"{module}.py").write_text(f"from atom_core.registry import Architecture\nROW = {row}\n")
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[atom.architectures]\ntoy = {module}:ROW\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_another_package_adds_an_architecture(tiny, tmp_path, monkeypatch):
    install_row(tmp_path, monkeypatch, "ToyForCausalLM")
    folder = checkpoints.copy(tiny("mistral"), tmp_path)
    checkpoints.edit_config(folder, architectures=["ToyForCausalLM"])
    assert Runner(folder).generate([[1, 2]], 3) == Runner(tiny("mistral")).generate([[1, 2]], 3)


def test_another_package_cannot_silently_replace_one(tmp_path, monkeypatch):
    install_row(tmp_path, monkeypatch, "LlamaForCausalLM")
    with pytest.raises(ValueError, match="LlamaForCausalLM is registered twice"):
        registry.architectures()


@pytest.mark.parametrize(
    ("variable", "value"),
    [("ATOM_THREADS", "0"), ("ATOM_THREADS", "two"), ("ATOM_KERNELS", "fast"), ("ATOM_DISABLE_VLLM_PLUGIN", "maybe")],
)
def test_bad_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}={value}"):
        Settings.from_environment()


def test_threads_setting(tiny, monkeypatch):
    monkeypatch.setenv("ATOM_THREADS", "5")
    assert "5 threads" in Runner(tiny("llama")).model.context.kernels.describe()


def test_a_rehearsal_needs_no_triton(tiny, monkeypatch):
    """A GPU host rehearses even where ATOM has fallen back to its reference for want of Triton."""
    monkeypatch.setitem(sys.modules, "atom_core.kernels.checked.backend", None)
    monkeypatch.setitem(sys.modules, "triton", None)
    model = Runner(tiny("llama")).model
    rehearse(model, max_requests=2)
    assert not model.has_caches_bound
