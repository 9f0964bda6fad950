"""These tests run on a GPU where there is one, and otherwise under Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.support.gpu.interpreter  # noqa: F401


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def _pretend(monkeypatch, library, target):
    from atom_core.kernels.triton.targets import TARGETS
    from tests.support.gpu import stand_ins

    stand_ins.install(monkeypatch, target)
    monkeypatch.setitem(TARGETS, "interpreter", replace(TARGETS["interpreter"], name=target))
    monkeypatch.setenv("ATOM_KERNELS", library)


@pytest.fixture
def on_amd(monkeypatch):
    monkeypatch.setenv("AITER_MLA_DECODE_PERSISTENT_MAX_BATCH", "32")
    return lambda target="gfx942": _pretend(monkeypatch, "aiter", target)


@pytest.fixture
def on_nvidia(monkeypatch):
    return lambda target="sm_90": _pretend(monkeypatch, "flashinfer", target)
